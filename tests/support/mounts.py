"""Mounts that only one command sees."""

import functools
import shlex
import shutil
import subprocess

import pytest


def mounted(*arguments):
    """The words before a command that is to run after `mount ARGUMENTS`."""
    script = f'mount {shlex.join(map(str, arguments))} && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


@functools.cache
def can_mount():
    trial = [*mounted("-t", "tmpfs", "trial", "/tmp"), "true"]
    return bool(shutil.which("unshare")) and subprocess.run(trial, capture_output=True).returncode == 0


needs_mounts = pytest.mark.skipif(not can_mount(), reason="mount namespaces are not permitted")
