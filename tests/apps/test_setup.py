"""Which build scripts/setup.sh makes, with mocks of nvidia-smi, of the installer and of CMake."""

import os
import subprocess

import pytest
from support.programs import ROOT

NO_DRIVER = (None, None)
pytestmark = pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="a real driver would be noticed")


@pytest.fixture
def setup(tmp_path):
    """Returns the finished script. What the mocks were asked is in its standard error."""

    def start(*flags, card=NO_DRIVER):
        driver, capability = card
        answer = f'case "$1" in *driver*) echo {driver};; *) echo 9.0; echo {capability};; esac' if driver else "exit 9"
        python = 'mkdir -p "$5/bin" && ln -s /bin/true "$5/bin/python"'
        mocks = {"nvidia-smi": answer, "micromamba": f'echo "$*"; {python}', "cmake": 'echo "$*"; mkdir -p build'}
        for name, body in mocks.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": tmp_path, "TRAINER_BUILD": tmp_path / "build"}
        command = [ROOT / "scripts/setup.sh", *flags]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return start


@pytest.mark.parametrize(
    ("flags", "card", "libtorch", "oldest"),
    [
        ([], NO_DRIVER, "cpu", None),
        ([], ("525.60.13", "8.0"), "cuda129", 70),
        ([], ("575.57.08", "9.0"), "cuda129", 70),
        ([], ("580.65.06", "7.5"), "cuda130", 75),
        ([], ("590.48.01", "12.0"), "cuda130", 75),
        ([], ("580.65.06", "7.0"), "cuda129", 70),
        (["--cuda"], NO_DRIVER, "cuda129", 70),
        (["--cuda"], ("580.65.06", "9.0"), "cuda130", 75),
        (["--cuda13"], NO_DRIVER, "cuda130", 75),
        (["--cuda12"], ("470.57.02", "8.0"), "cuda129", 70),
        (["--cpu"], ("580.65.06", "9.0"), "cpu", None),
    ],
)
def test_the_driver_and_the_cards_choose_the_build(setup, flags, card, libtorch, oldest):
    done = setup(*flags, card=card)
    assert done.returncode == 0, done.stderr
    assert f".*={libtorch}_mkl" in done.stderr
    assert (f"ARCHITECTURES={oldest}-real;80-real;90-real;100-real;120 " in done.stderr) == bool(oldest)


def test_a_driver_that_no_build_runs_on_is_refused(setup):
    done = setup(card=("470.57.02", "8.0"))
    assert done.returncode == 2
    assert "driver here is 470, and the trainer needs 525" in done.stderr


def test_a_build_keeps_its_kind_and_the_sites_libraries(setup, tmp_path):
    (tmp_path / "site/lib").mkdir(parents=True)
    setup("--cuda13")
    assert f"-Wl,-rpath,{tmp_path}/site/lib " in setup(f"--site={tmp_path}/site").stderr
    again = setup().stderr
    assert "The CUDA13 build" in again
    assert "--fresh" not in again
    assert "is not the folder of an installed library" in setup("--site=absent").stderr
