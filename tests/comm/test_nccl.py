"""The whole trainer on the CPU, with NCCL's groups in place of MPI's, over the mock in tests/apps/mock_nccl."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support.programs import BIN, mpirun, run

PROGRAM = "trainer_on_mock_nccl"
HOST = os.uname().nodename
CONFIG = """
output: run
device: cpu
model: {family: gpt2, layers: 2, hidden: 16, heads: 2, vocabulary: 50, context: 16}
data: {train: data.jsonl, sequence_length: 16, append_eos: false}
train: {steps: 6, batch_size: 4}
parallel: {sharding: zero3}
"""
pytestmark = pytest.mark.skipif(not (BIN / PROGRAM).exists(), reason="only the CPU build has the mock")


def environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")} | variables


@pytest.fixture
def train(tmp_path):
    (tmp_path / "run.yaml").write_text(CONFIG)
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": [i * i % 47 for i in range(200)]}))

    def start(*settings, program=PROGRAM, status=0, **variables):
        arguments = ["launch", "--ranks=2", "--config=run.yaml", *(f"--set={setting}" for setting in settings)]
        # A job that waits for the watchdog's ten minutes, or for the mock's five, runs into this limit.
        return run(program, *arguments, cwd=tmp_path, env=environment(**variables), status=status, timeout=30)

    return start


@pytest.mark.parametrize("layout", ["{sharding: zero3}", "{pipeline: 2}", "{context: 2}"])
def test_it_trains_as_it_does_over_mpi(tmp_path, train, layout):
    train(f"parallel={layout}")
    train(f"parallel={layout}", "output=mpi", program="trainer")
    ours, theirs = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("run", "mpi"))
    assert ours == theirs


@pytest.mark.parametrize("fault", ["allocation", "allocation and abort"])
def test_a_rank_whose_allocation_fails_says_so_before_it_aborts_and_never_waits_in_destroy(train, fault):
    errors = train(MOCK_FAULT=fault, status=1).stderr
    assert errors.index(f"error: rank 1 on {HOST}: cannot allocate") < errors.index("mock NCCL aborts on rank 1")


def test_an_asynchronous_error_ends_the_job_with_its_cause(tmp_path, train):
    done = train(MOCK_FAULT="link", status=1)
    cause = "NET/IB: Got completion from peer 10.0.0.2 with status=12"
    message = f"a link has failed for rank 1 on {HOST}: NCCL says remote process exited or there was a network error"
    assert f"error: {message}: {cause}" in done.stderr
    assert f"NCCL WARN {cause}" in done.stderr
    assert done.stdout == ""
    assert not (tmp_path / "run/model").exists()


def test_the_users_level_of_logging_holds(train):
    assert "NCCL WARN" not in train(MOCK_FAULT="link", NCCL_DEBUG="VERSION", status=1).stderr


def test_a_rank_that_hangs_in_destroy_does_not_count_as_working(train):
    assert "nothing has moved for 3.0s" in train("parallel.timeout=3s", MOCK_FAULT="destroy", status=1).stderr


def test_an_invalid_device_ordinal_comes_with_its_remedy(train):
    errors = train(MOCK_FAULT="ordinal", status=1).stderr
    assert re.search("error: rank 1 .*invalid device ordinal.*--gpus-per-node in place of --gpus-per-task", errors)


def transport(**variables):
    done = mpirun(2, PROGRAM, "doctor", "--device=cpu", "--mebibytes=1", "--json", env=environment(**variables))
    (finding,) = (row for row in json.loads(done.stdout)["findings"] if row["topic"] == "transport")
    assert ("NCCL INFO" in done.stderr) == ("NCCL_DEBUG" in variables)
    return finding["verdict"], finding["text"]


def test_the_doctor_names_the_transport_and_its_bandwidth():
    verdict, text = transport(MOCK_VIA="NET/IB/3/GDRDMA", NCCL_DEBUG="INFO")
    assert verdict == "ok"
    assert re.fullmatch(r"among all 2 ranks: NCCL uses NET/IB with GPUDirect RDMA, and all-reduces at .*iB/s", text)


@pytest.fixture
def site(tmp_path):
    """A folder with the plugin, and with a libfabric and an rdma-core of its own: copies of those that MPI loads."""
    plugin = BIN.parent / "mock_plugin/libnccl-net.so"
    if not plugin.exists():
        pytest.skip("this MPI has no libfabric")
    listing = subprocess.check_output(["ldd", plugin], text=True)
    for path in (plugin, *re.findall(r"=> (\S+/lib(?:fabric|efa|ibverbs|rdmacm|nl|atomic)\S+)", listing)):
        shutil.copy(path, tmp_path)
    return str(tmp_path)


def test_the_sites_plugin_gets_the_sites_libfabric(site):
    verdict, text = transport(LD_LIBRARY_PATH=site)
    assert verdict == "ok"
    assert "NCCL uses NET/Libfabric with GPUDirect RDMA" in text


def test_the_doctor_warns_of_tcp(site):
    verdict, text = transport(LD_LIBRARY_PATH=site, NCCL_NET_PLUGIN="none")
    assert verdict == "warning"
    assert re.search("NCCL uses NET/Socket, .* That is TCP", text)
