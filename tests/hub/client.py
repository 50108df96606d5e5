"""Calls Repository through client.cpp."""

import subprocess
from pathlib import Path

from support.programs import BIN, run


def arguments(calls, name="owner/model", revision="main", kind="model", network="allowed"):
    return [kind, network, str(name), revision, *calls]


def ask(*calls, **repository):
    return run("hub_client", *arguments(calls, **repository), timeout=120).stdout.splitlines()


def content(file, **repository):
    return Path(ask(f"get={file}", **repository)[0]).read_bytes()


def refused(*calls, **repository):
    """The message of the InputError."""
    return run("hub_client", *arguments(calls, **repository), status=2, timeout=120).stderr


def start(*calls, **repository):
    command = [BIN / "hub_client", *arguments(calls, **repository)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
