"""`trainer compare`, beside the runs that it stands for."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from support.programs import BIN, DEVICE, ON_GPU, ROOT, trainer

RANKS = 1 if ON_GPU else 2


@pytest.fixture
def config(tmp_path):
    model = {"family": "gptj", "layers": 2, "hidden": 32, "heads": 2, "context": 64, "tokenizer": "bytes"}
    data = {"train": str(ROOT / "lib/base/files.h"), "sequence_length": 16}
    settings = {"output": str(tmp_path / "run"), "device": DEVICE, "model": model, "data": data}
    path = tmp_path / "run.yaml"
    path.write_text(yaml.safe_dump(settings | {"train": {"precision": "fp32"}, "optimizer": {"lr": 0.01}}))
    return path


def compare(config, *arguments, ranks=1, **options):
    return trainer("compare", "--config", config, "--ranks", ranks, "--steps", 2, *arguments, **options)


def test_each_combination_has_the_loss_of_its_run_and_leaves_nothing(config, tmp_path):
    varied = ["--vary", "parallel.sharding=zero1,fsdp", "--vary", "data.sequence_length=128,16"]
    runs = json.loads(compare(config, *varied, "--json", ranks=RANKS, cwd=tmp_path).stdout)["runs"]
    assert [(*run["settings"].values(), run["status"]) for run in runs] == [
        (sharding, *rest) for sharding in ("zero1", "fsdp") for rest in (("128", "refused"), ("16", "ok"))
    ]
    assert "data.sequence_length is 128" in runs[0]["reason"]
    assert {path.name for path in tmp_path.iterdir()} <= {"run.yaml", ".cache", ".nv"}

    trainer("--config", config)
    fourth = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[3])
    for run, sharding in ((runs[1], "zero1"), (runs[3], "zero3")):
        assert run["loss"] == pytest.approx(fourth["loss"], rel=1e-4)
        assert run["layout"].startswith(f"sharding: {sharding}")
        assert (run["ranks"], run["chosen"]["train.micro_batch_size"]) == (RANKS, str(8 // RANKS))
        assert run["tokens_per_second"] * run["step_seconds"] == pytest.approx(8 * 16)


def test_a_peak_is_its_own_runs_and_what_does_not_fit_is_marked(config):
    models = "model={hidden: 16384, layers: 8},{hidden: 512},{hidden: 32}"
    done = compare(
        config, "--vary", models, "--set", "memory={limit: 6GiB, offload: none}", "--set=device=cpu", "--json"
    )
    huge, large, small = json.loads(done.stdout)["runs"]
    assert (huge["status"], huge["fits"], "loss" in huge) == ("does_not_fit", False, False)
    assert huge["planned_memory_bytes"] > 16 * 8 * 12 * 16384**2
    assert large["peak_memory_bytes"] - small["peak_memory_bytes"] > 12 * 2 * 12 * 512**2


def test_private_data_is_not_opened_even_by_a_run_without_privacy(config):
    settings = ["--set", "data.train=absent.jsonl", "--set", "privacy={epsilon: 8}"]
    header, *rows, note = compare(config, *settings, "--vary", "privacy=null,{epsilon: 1}").stdout.splitlines()
    assert header.split() == ["privacy", "tokens/s", "peak", "planned", "ranks", "layout"]
    assert [("sharding: none" in row) for row in rows] == [True, True]
    assert "made-up records" in note


def test_private_training_is_profiled_on_made_up_records(config, tmp_path):
    text = compare(config, "--set=data.train=absent.jsonl", "--set=privacy={epsilon: 8}", "--profile").stdout
    assert all(words in text for words in ("Step 5 took", "AddNoise", "by instruction", "made-up records"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        ([], "--vary is required"),
        (["parallel.shardng=a,b"], "did you mean parallel.sharding?"),
        (["parallel.sharding"], "has no values"),
        (["train.seed=1", "train.seed=2"], "names train.seed twice"),
        ([f"{key}={str(list(range(40)))[1:-1]}" for key in ("train.seed", "train.steps")], "more than 1000 runs"),
        (["parallel.sharding=zero9"], "refused"),
    ],
)
def test_bad_input(config, varied, message):
    done = compare(config, *(f"--vary={variation}" for variation in varied), status=2)
    assert message in done.stdout + done.stderr


def test_ctrl_c_ends_the_comparison(config):
    command = [BIN / "trainer", "compare", "--config", config, "--ranks=1", "--steps=10000", "--vary=train.seed=1,2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text():
                assert process.poll() is None
            os.kill(process.pid, signal.SIGINT)
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, "stopped" in output) == (1, True)
    assert "Run 2" not in errors
    assert "checkpoint" not in errors
