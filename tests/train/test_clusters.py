"""What ranks confirm at the start, the doctor, and jobs on two hosts."""

import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.hosts import WORKERS, cluster
from support.programs import BIN, DEVICE, MPIRUN, mpirun, run, trainer

CONFIG = """
output: {output}
device: cpu
model: {model}
data: {{train: {data}, sequence_length: 16, append_eos: false}}
train: {{steps: 3, batch_size: 4}}
optimizer: {{lr: 0.001}}
"""
NEW_MODEL = "{family: gpt2, layers: 1, hidden: 16, heads: 2, vocabulary: 50, context: 16}"
COLLECTIVES = ["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send"]


def write_data(path, last=0):
    path.write_text(json.dumps({"input_ids": [*(i * i % 47 for i in range(199)), last]}) + "\n")


def write_run(folder, output="run"):
    write_data(folder / "data.jsonl")
    (folder / "run.yaml").write_text(CONFIG.format(output=folder / output, model=NEW_MODEL, data=folder / "data.jsonl"))
    return folder / "run.yaml"


def losses(output):
    return [row["loss"] for row in map(json.loads, (output / "metrics.jsonl").read_text().splitlines())]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The output of one rank."""
    folder = tmp_path_factory.mktemp("alone")
    trainer("--config", write_run(folder), "--set", f"data.cache={folder / 'cache'}")
    return folder / "run"


@pytest.fixture
def hosts(tmp_path):
    with cluster(tmp_path) as made:
        yield made


def change_config(folder):
    (folder / "run.yaml").write_text((folder / "run.yaml").read_text().replace("0.001", "0.002"))


def change_weights(folder):
    tensors = safetensors.numpy.load_file(folder / "base/model.safetensors")
    tensors["transformer.ln_f.bias"] += np.float32(1e-3)
    safetensors.numpy.save_file(tensors, folder / "base/model.safetensors")


@pytest.mark.parametrize(
    ("change", "subject", "difference"),
    [
        (change_config, "another config", "optimizer.lr is 0.002, not 0.001"),
        (change_weights, "another model", "tensor transformer.ln_f.bias is fp32 [16] with digest"),
        (lambda folder: write_data(folder / "data.jsonl", last=1), "other data", "data.train is 200 tokens with"),
    ],
)
def test_ranks_name_the_difference_between_their_files(tmp_path, alone, change, subject, difference):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        shutil.copytree(alone / "model", folder / "base")
        write_data(folder / "data.jsonl")
        (folder / "run.yaml").write_text(
            CONFIG.format(output=tmp_path / "run", model="{path: base}", data="data.jsonl")
        )
    change(second)
    launcher = [*MPIRUN, "-np", "1", "--wdir", first, BIN / "trainer", "--config", "run.yaml"]
    done = run("trainer", "--config", "run.yaml", launcher=[*launcher, ":", "-np", "1", "--wdir", second], status=2)
    host = os.uname().nodename
    assert f"rank 1 on {host} has {subject} than rank 0 on {host}:\n  {difference}" in done.stderr
    assert done.stderr.count(", not ") == 1


def findings(done):
    return [(row["topic"], row["verdict"], row["text"]) for row in json.loads(done.stdout)["findings"]]


def test_the_doctor_fails_without_the_device_and_notices_idle_cores():
    cpus = os.sched_getaffinity(0)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    launcher = ["taskset", "-c", str(min(cpus))]
    device, cores = findings(trainer("doctor", "--device=cuda", "--json", launcher=launcher, env=environment, status=1))
    assert device[:2] == ("device", "failed")
    assert "needs a GPU" in device[2]
    assert (f"no rank may use {len(cpus) - 1} of the host's CPUs" in cores[2]) == (len(cpus) > 1)


def test_the_doctor_checks_kernels_and_collectives():
    done = mpirun(2, "trainer", "doctor", "--device", DEVICE, "--mebibytes=1")
    passed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("ok")]
    assert [topic for topic in passed if topic not in ("cores", "fast", "transport", "links")] == [
        "device",
        "device",
        "kernels",
        "kernels",
        *COLLECTIVES,
    ]


def test_two_hosts_train_as_one_rank_does(tmp_path, hosts, alone):
    layout = ("--set", "parallel={sharding: zero3, shard_group: 2}")
    done = trainer(
        "launch", "--config", write_run(tmp_path), "--hostfile", hosts.hostfile, *layout, launcher=hosts.on("alpha")
    )
    assert re.search(r"Links: .*B/s within a host, .*B/s between hosts\.", done.stderr)
    assert losses(tmp_path / "run") == pytest.approx(losses(alone), rel=1e-5)
    assert not list(tmp_path.glob(".*partial"))


def across(hosts, ranks, *options):
    return [*hosts.on("alpha"), *MPIRUN[:5], "--hostfile", hosts.hostfile, "-np", str(ranks), *options]


def test_an_output_folder_that_is_not_shared_is_refused(tmp_path, hosts):
    config = write_run(tmp_path, hosts.private / "run")
    done = trainer("--config", config, launcher=across(hosts, 2, "--map-by", "node"), status=2)
    assert "which is another folder for rank 1 on beta than for rank 0 on alpha" in done.stderr


def test_a_token_reaches_other_hosts_and_shows_to_no_other_user(tmp_path, hosts):
    token, scratch = "hf_madeup", tmp_path / "scratch"
    scratch.mkdir()
    command = [*hosts.on("login"), BIN / "mock_trainer", "launch", "--config", write_run(tmp_path), "--act=hang"]
    command += ["--hostfile", hosts.hostfile, "--ranks=2"]
    environment = os.environ | {"HUGGING_FACE_HUB_TOKEN": token, "TMPDIR": str(scratch)}
    assert token.encode() not in subprocess.check_output([*command, "--dry-run"], env=environment)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as job:
        try:
            ranks = [int(job.stdout.readline()) for _ in range(2)]
            assert all(token.encode() in Path(f"/proc/{pid}/environ").read_bytes() for pid in ranks)
            everything = [pid for name in ("login", *WORKERS) for pid in hosts.processes(name)]
            assert not any(token.encode() in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in everything)
            assert not any(token.encode() in file.read_bytes() for file in scratch.rglob("*") if file.is_file())
        finally:
            job.kill()


def test_ranks_are_renumbered_host_by_host(hosts):
    done = run("watchdog_probe", 60, "nothing", 0, launcher=across(hosts, 3, "--map-by", "node"))
    assert sorted(line.split()[:2] for line in done.stdout.splitlines()) == [["0", "0"], ["1", "2"], ["2", "1"]]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def lose_a_host(folder, hosts, start):
    command = [*start, "--config", write_run(folder), "--set", "train.steps=1000000", "--set", "parallel.timeout=2s"]
    log, metrics = folder / "log", folder / "run/metrics.jsonl"
    with log.open("w") as errors:
        job = subprocess.Popen(command, stderr=errors)
    wait_until(lambda: job.poll() is not None or (metrics.exists() and metrics.stat().st_size > 0))
    hosts.cut_off("beta")
    assert job.wait(30) == 1
    assert "no answer from rank 1 on beta for 2.0s (parallel.timeout)" in log.read_text()
    wait_until(lambda: not any("trainer" in hosts.processes(name).values() for name in WORKERS))


def test_a_host_that_is_cut_off_is_named_and_the_job_ends(tmp_path, hosts):
    """Under bare mpirun, and at the same time on a second cluster under `launch` on a host without ranks."""
    (tmp_path / "second").mkdir()
    with ThreadPoolExecutor() as pool, cluster(tmp_path / "second") as others:
        launch = [*others.on("login"), BIN / "trainer", "launch", "--hostfile", others.hostfile, "--ranks=2"]
        launched = pool.submit(lose_a_host, tmp_path / "second", others, launch)
        lose_a_host(tmp_path, hosts, [*across(hosts, 2, "--map-by", "node"), BIN / "trainer"])
        launched.result()
