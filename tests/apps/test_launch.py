"""The command line and the launcher under the real mpirun, with a mock in place of training."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.programs import BIN, ROOT, run, trainer

MOCK = str(BIN / "mock_trainer")


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "my run.yaml"
    path.write_text("model: {path: m}\ndata: {train: t}\noutput: o\nparallel:\n  tensor: 1\n")
    return path


def launch(config, *arguments, **options):
    return run("mock_trainer", "launch", "--config", config, *arguments, timeout=50, **options)


def bindings(config, *arguments, **options):
    """Of each rank: whether it yields, the size of its thread pool, and its CPUs."""
    rows = [line.split() for line in launch(config, "--act=binding", *arguments, **options).stdout.splitlines()]
    return [(row[0] == "1", int(row[1]), set(map(int, row[2:]))) for row in rows]


@contextlib.contextmanager
def running(command, **options):
    """A process in a group of its own, as a shell starts it, and the ids of its two ranks once they are up."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options) as process:
        try:
            yield process, [int(process.stdout.readline()) for _ in range(2)]
        finally:
            process.kill()


def two_ranks(config, act):
    return running([MOCK, "launch", "--config", config, "--ranks=2", f"--act={act}"])


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_end(pids):
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to do"),
        (["lanch"], "did you mean launch?"),
        (["run.yaml"], "write --config before run.yaml"),
        (["launch"], "--config is required"),
        (["launch", "--config", "absent.yaml"], "cannot read absent.yaml"),
        (["launch", "--config", "c", "--ranks", "0"], "--ranks"),
        (["options", "optimiser"], "did you mean optimizer?"),
    ],
)
def test_usage_errors_exit_with_2(arguments, message):
    assert message in trainer(*arguments, status=2).stderr


def test_no_command_trains(config):
    done = run("mock_trainer", "--set", "data.text_field=a", "--config", config, "--act=echo")
    assert done.stdout.startswith("a ")


def test_settings_and_environment_reach_the_ranks_unchanged(config):
    text = '$HOME `date` ; "a"  : --mca [b,c]'
    environment = {"HF_TOKEN": "made-up", "PATH": "/usr/bin:/bin", "HOME": os.environ["HOME"]}
    done = launch(config, "--ranks=2", "--act", "echo", "--set", f"data.text_field='{text}'", env=environment)
    assert done.stdout.splitlines() == [f"{text} made-up"] * 2


def test_every_variable_that_the_trainer_or_nccl_reads_is_forwarded(config):
    sources = [file.read_text() for top in ("lib", "apps") for file in (ROOT / top).rglob("*.cpp")]
    read = {name for text in sources if "getenv" in text for name in re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', text)}
    assert {"HUGGING_FACE_HUB_TOKEN", "NCCL_NET_PLUGIN"} <= read
    # The launchers set these for each rank, or the rank does.
    ours = {name for name in read if not re.match("OMPI_|PMIX?_|SLURM_|(OPAL|PRTE)_PREFIX|TRAINER_SHARE_CORES", name)}
    names = ours | {"LD_PRELOAD", "OFI_NCCL_PROTOCOL", "FI_EFA_USE_DEVICE_RDMA", "CUDNN_LOGLEVEL_DBG", "https_proxy"}
    environment = os.environ | dict.fromkeys([*names, "DISPLAY", "AWS_SECRET_ACCESS_KEY"], "")
    words = set(launch(config, "--ranks=2", "--dry-run", env=environment).stdout.splitlines())
    assert names - words == set()
    assert not words & {"DISPLAY", "AWS_SECRET_ACCESS_KEY"}


def test_a_bad_config_is_reported_once(config):
    command = launch(config, "--ranks=4", "--dry-run").stdout.splitlines()
    config.write_text(config.read_text() + "train:\n  step: 3\n")
    message = f"error: {config}:7: unknown key train.step; did you mean train.steps?\n"
    assert launch(config, "--ranks=4", status=2).stderr == message
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr.count("unknown key")) == (2, 1)
    assert message in done.stderr


def test_a_late_setting_error_gets_its_line_once(config):
    errors = launch(config, "--ranks=3", "--act=refuse", status=2).stderr
    assert errors.count("does not fit") == 1
    assert f"{config}:5: parallel.tensor is 1" in errors


@pytest.mark.parametrize(
    ("act", "status", "message"),
    [
        ("second-refuses", 2, "a file is missing here"),
        ("second-fails", 1, "rank 1 on "),
        ("second-crashes", 1, "signal 9"),
    ],
)
def test_the_failure_of_one_rank_ends_all_and_is_reported(config, act, status, message):
    assert message in launch(config, "--ranks=2", f"--act={act}", status=status).stderr


def test_binding_starves_no_thread(config):
    mask = os.sched_getaffinity(0)
    cores = int(run("mock_trainer", "--config", config, "--act=binding").stdout.split()[1])
    for ranks in {1, min(cores, 2)}:
        shares = bindings(config, f"--ranks={ranks}")
        assert sum(threads for _, threads, _ in shares) == cores
        cpus = [cpu for _, _, share in shares for cpu in share]
        assert len(cpus) == len(set(cpus))
        assert set(cpus) <= mask
        assert not any(yields for yields, _, _ in shares)


def test_more_ranks_than_cores_stay_in_the_mask_and_yield(config):
    mask = {max(os.sched_getaffinity(0))}
    assert bindings(config, "--ranks=3", preexec_fn=lambda: os.sched_setaffinity(0, mask)) == [(True, 1, mask)] * 3


def test_hostfile(config, tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=3\r\n")
    assert len(bindings(config, "--hostfile", tmp_path / "hosts")) == 3


def test_one_rank_for_each_gpu_of_the_driver(config):
    assert len(bindings(config, env=os.environ | {"LD_LIBRARY_PATH": str(BIN.parent / "mock_driver")})) == 3


@pytest.mark.parametrize("request_", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_asks_the_ranks_to_save(config, request_):
    with two_ranks(config, "save") as (process, _):
        os.killpg(process.pid, request_)
        assert process.stdout.readline() == "asked\n"
        assert process.wait(30) == 75


def test_a_signal_before_the_ranks_listen_still_means_run_again(config):
    with two_ranks(config, "start-slowly") as (process, _):
        process.terminate()
        assert process.wait(30) == 75


def test_a_second_interrupt_kills(config):
    with two_ranks(config, "hang") as (process, ranks):
        os.killpg(process.pid, signal.SIGINT)
        assert [process.stdout.readline() for _ in ranks] == ["asked\n"] * 2
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 1
        assert_end(ranks)


def test_everything_dies_with_the_launcher(config):
    with two_ranks(config, "hang") as (process, ranks):
        mpirun = int(Path(f"/proc/{ranks[0]}/stat").read_text().rpartition(")")[2].split()[1])
        process.kill()
        assert_end([mpirun, *ranks])


@pytest.fixture
def slurm(tmp_path):
    """An environment in which Slurm's commands are mocks. Its srun exits with $TASK_STATUS."""
    for name, body in {"scontrol": f'echo "$*" > "{tmp_path}/scontrol.log"', "srun": 'exit "$TASK_STATUS"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "trainer").symlink_to(MOCK)
    return os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "17"}


def test_the_launch_script_passes_the_signal_on_and_requeues(config, tmp_path, slurm):
    command = ["bash", ROOT / "scripts/slurm/launch.sbatch", config, "--ranks=2"]
    assert subprocess.run([*command, "--act=refuse"], env=slurm, timeout=50).returncode == 2
    assert not (tmp_path / "scontrol.log").exists()
    with running([*command, "--act=save"], env=slurm) as (process, _):
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 75
    assert (tmp_path / "scontrol.log").read_text() == "requeue 17\n"


@pytest.mark.parametrize("status", [0, 2, 75])
def test_the_srun_script_requeues_only_after_an_early_stop(config, tmp_path, slurm, status):
    command = ["bash", ROOT / "scripts/slurm/srun.sbatch", config]
    assert subprocess.run(command, env=slurm | {"TASK_STATUS": str(status)}).returncode == status
    assert (tmp_path / "scontrol.log").exists() == (status == 75)
