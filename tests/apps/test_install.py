"""An installed trainer that has been moved, with no environment and, where that is permitted, no conda environment."""

import json
import re
import shutil
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from support.mounts import can_mount, mounted
from support.programs import BIN, ON_GPU, trainer

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU's machine need not have the build folder")
CONFIG = """
output: run
device: cpu
model: {family: gpt2, layers: 1, hidden: 16, heads: 2, context: 16}
data: {train: rows.parquet, cache: cache}
train: {steps: 2}
"""


def test_a_moved_installation_trains_on_two_ranks_from_parquet(tmp_path):
    build = BIN.parent
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path / "first"], check=True, capture_output=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    environment = (build / "prefix").read_text().strip()
    bundle = prefix / "libexec/trainer"
    loaded = subprocess.run(["ldd", *(bundle / "bin").iterdir()], capture_output=True, text=True, env={}).stdout
    assert "libmpi" in loaded
    assert environment not in loaded
    assert "not found" not in loaded

    (tmp_path / "run.yaml").write_text(CONFIG)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["some words"] * 40}), tmp_path / "rows.parquet")
    hiding = mounted("-t", "tmpfs", "hidden", environment) if can_mount() else []
    command = [*hiding, "env", "-i", prefix / "bin/trainer", "launch", "--config=run.yaml", "--ranks=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Plan for 2 x" in done.stderr
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[1])["step"] == 2
    shutil.rmtree(prefix)


def test_the_version_names_the_libraries_that_are_loaded():
    first, *lines = trainer("--version").stdout.splitlines()
    versions = dict(line.split(": ") for line in lines)
    assert re.fullmatch(r"trainer \d+\.\d+\.\d+", first)
    mpi = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    assert versions["MPI"] == "Open MPI v" + re.search(r"\d[\d.]+", mpi)[0]
    linked = subprocess.run(["ldd", BIN / "trainer"], capture_output=True, text=True).stdout
    for name, library in (("LibTorch", "libtorch_cpu"), ("CUDA", "libcudart"), ("NCCL", "libnccl")):
        assert re.match(r"\d+\.\d+" if library in linked else "not loaded", versions[name])
