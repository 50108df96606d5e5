"""Runs each C++ test program."""

import pytest
from support.programs import ON_GPU, ROOT, mpirun, run

FOLDERS = sorted({source.parent.name for source in (ROOT / "tests").glob("*/*_test.cpp")} - {"train"})


def test_layouts():
    done = mpirun(1 if ON_GPU else 8, "test_train", status=None, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("folder", FOLDERS)
def test_program(folder):
    done = run(f"test_{folder}", status=None, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
