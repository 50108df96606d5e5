"""Runs each C++ test program."""

import pytest
from support.programs import ROOT, run

FOLDERS = sorted({source.parent.name for source in (ROOT / "tests").glob("*/*_test.cpp")})


@pytest.mark.parametrize("folder", FOLDERS)
def test_program(folder):
    done = run(f"test_{folder}", status=None, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
