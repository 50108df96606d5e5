"""Groups, the start of a job and the watchdog, on one host."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.programs import BIN, MPIRUN, mpirun, trainer

TIMEOUT = 1.5


def test_groups_of_three():
    done = mpirun(3, "test_comm", "--order", "decl", status=None, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_a_launcher_that_mpi_does_not_know_is_refused(variable):
    environment = os.environ | {variable: "4", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}
    assert "the launcher started 4 tasks, but MPI sees 1" in trainer("doctor", env=environment, status=2).stderr


def test_ucx_hooks_nothing_alone_or_over_shared_memory():
    environment = os.environ | {"UCX_MEM_LOG_LEVEL": "debug"}
    for done in (trainer("--version", env=environment), mpirun(1, "trainer", "--version", env=environment)):
        assert "UCX" not in done.stdout + done.stderr


# The act, the rank of two that performs it, and what the job ends with; None if it ends well.
ACTS = [
    ("host-work", 0, None),
    ("device-work", 1, None),
    ("freeze", 1, "no answer from rank 1 on {host} for 1.5s (parallel.timeout)"),
    ("freeze", 0, "no answer from rank 0 on {host} for 1.5s"),
    ("stuck-device", 1, "device work is stuck for rank 1 on {host};"),
    ("wrong-collective", 1, "every rank is waiting for another"),
    ("die", 1, "rank 1 with PID"),
]


@pytest.fixture(scope="module")
def jobs():
    """They mostly sleep, so they run side by side."""
    with ThreadPoolExecutor(4) as pool:
        return {
            (act, rank): pool.submit(mpirun, 2, "watchdog_probe", TIMEOUT, act, rank, status=None, timeout=60)
            for act, rank, _ in ACTS
        }


@pytest.mark.parametrize(("act", "rank", "message"), ACTS)
def test_the_watchdog_ends_only_a_job_that_cannot_go_on(jobs, act, rank, message):
    done = jobs[act, rank].result()
    assert (done.returncode == 0) == (message is None), done.stderr
    assert message.format(host=os.uname().nodename) in done.stderr if message else done.stderr == ""


def test_a_job_may_be_suspended_for_longer_than_the_timeout():
    command = [*MPIRUN, "-np", "2", BIN / "watchdog_probe", "1", "host-work", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        ranks = [int(job.stdout.readline().split()[2]) for _ in range(2)]
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(1.5)
        for pid in ranks:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.1)
        assert job.wait(60) == 0
