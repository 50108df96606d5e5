"""Runs the programs that the build made."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TRAINER_BUILD", ROOT / "build")) / "bin"


def run(program, *arguments, status=0, timeout=300, **options):
    """Runs a built program, checks its exit status, and returns the finished process with its output as text."""
    command = [str(BIN / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout, **options)
    assert status in (None, done.returncode), f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done


def trainer(*arguments, **options):
    return run("trainer", *arguments, **options)
