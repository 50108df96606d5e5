"""Runs the programs that the build made."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TRAINER_BUILD", ROOT / "build")) / "bin"
DEVICE = os.environ.get("TRAINER_TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
]


def run(program, *arguments, launcher=(), status=0, timeout=300, **options):
    """Runs a built program, checks its exit status, and returns the finished process with its output as text."""
    command = [*launcher, str(BIN / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=timeout, **options)
    assert status in (None, done.returncode), f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done


def trainer(*arguments, **options):
    return run("trainer", *arguments, **options)


def launcher_for(ranks):
    """The words that start several ranks, which on a GPU share one card: NCCL is told that each is a host."""
    wrapper = []
    if ON_GPU and ranks > 1:
        script = 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
        wrapper = ["sh", "-c", script, "sh"]
    return [*MPIRUN, "-np", str(ranks), *wrapper]


def mpirun(ranks, program, *arguments, **options):
    return run(program, *arguments, launcher=launcher_for(ranks), **options)
