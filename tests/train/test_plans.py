"""`trainer plan`, `auto` and offloading, through the commands."""

import json
import os
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.experiments import LENGTH, make_blocks, make_model, read_metrics, train, write_config
from support.programs import ON_GPU, ROOT, trainer

GPTJ = {"family": "gptj", "layers": 28, "hidden": 4096, "heads": 16, "vocabulary": 50400, "context": 2048}
PARAMETERS = 6_050_882_784
exact = pytest.mark.skipif(ON_GPU, reason="a GPU repeats nothing bit for bit")


def plan(config, ranks, device, *settings, **options):
    arguments = ["--ranks", ranks, "--device", device, *(f"--set={setting}" for setting in settings)]
    return json.loads(trainer("plan", "--json", "--config", config, *arguments, **options).stdout)


@pytest.fixture
def gptj(tmp_path):
    path = tmp_path / "gptj.yaml"
    path.write_text(yaml.safe_dump({"output": "none", "model": GPTJ, "data": {"train": "absent.txt"}}))
    return path


@pytest.mark.parametrize(
    ("config", "model", "ranks", "device", "offloads"),
    [
        ("gptj", "gpt-j-6b", 8, "a100-40gb", False),
        ("gptj", "gpt-j-6b", 1, "rtx-4090", True),
        ("gptj-lora", "gpt-j-6b", 1, "rtx-4090", False),
        ("neox-20b", "gpt-neox-20b", 8, "a100-80gb", False),
        ("neox-20b-tensor8", "gpt-neox-20b", 8, "a100-80gb", False),
        ("neox-20b-96gpus", "gpt-neox-20b", 96, "a100-40gb", False),
        ("neox-20b-qlora", "gpt-neox-20b", 1, "rtx-4090", False),
    ],
)
def test_shipped_configs_fit(public_data, config, model, ranks, device, offloads):
    found = plan(ROOT / f"configs/{config}.yaml", ranks, device, f"model.path={public_data / 'model-configs' / model}")
    assert found["fits"]
    assert (found["config"]["memory"]["offload"] != "none") == offloads


@pytest.mark.parametrize(
    ("settings", "weights", "gradients", "optimizer"),
    [
        (["parallel.sharding=none"], 2, 4, 10),
        (["parallel.sharding=zero1"], 2, 4, 10 / 8),
        (["parallel.sharding=zero2", "train.precision=fp16"], 2, 4 / 8, 12 / 8),
        (["parallel.sharding=zero3", "train.precision=fp32"], 4 / 8, 4 / 8, 8 / 8),
        (["parallel.sharding=zero3", "parallel.shard_group=2", "optimizer.state=bf16"], 1, 2, 2),
    ],
)
def test_bytes_of_state_for_each_parameter(gptj, settings, weights, gradients, optimizer):
    accumulating = ["train.batch_size=16", "train.micro_batch_size=1", "memory.wave=1", "memory.offload=none"]
    memory = plan(gptj, 8, "h200", *accumulating, *settings)["memory_bytes"]
    found = [memory[name] / PARAMETERS for name in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx([weights, gradients, optimizer], rel=1e-3)


def test_auto_recomputes_activation_functions_where_that_is_nearly_free(gptj):
    def recompute(*settings):
        shape = ["model.layers=6", "model.hidden=1024", "model.heads=4", "train.batch_size=1", "memory.limit=64GiB"]
        # With many cores, memory is the slower part, and recomputing is not nearly free.
        one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
        return plan(gptj, 1, "cpu", *shape, *settings, launcher=one_core)["config"]["memory"]["recompute"]

    assert recompute("model.vocabulary=1024") == "light"
    assert recompute("data.sequence_length=32") == "none"
    assert recompute("model.vocabulary=1024", "memory.recompute=none") == "none"


def test_auto_recomputes_only_the_blocks_that_it_must(gptj):
    settings = ["memory.limit=17.5GiB", "parallel.sharding=zero3", "train.micro_batch_size=1"]
    memory = plan(gptj, 8, "a100-40gb", *settings)["config"]["memory"]
    assert memory["offload"] == "none"
    assert 0 < memory["recomputed_blocks"] < 28
    fewer = [f"memory.recompute={memory['recompute']}", f"memory.recomputed_blocks={memory['recomputed_blocks'] - 3}"]
    assert not plan(gptj, 8, "a100-40gb", *settings, *fewer, "memory.offload=none")["fits"]


def test_more_ranks_do_not_lower_activations_and_the_plan_says_so(gptj):
    settings = ["parallel.sharding=zero3", "train.micro_batch_size=4", "memory.recompute=none", "train.batch_size=256"]
    settings += ["memory.wave=1", "memory.logits=512MiB"]
    few, many = (plan(gptj, ranks, "h200", *settings) for ranks in (8, 64))
    assert many["memory_bytes"]["activations"] >= 0.99 * few["memory_bytes"]["activations"]
    assert re.match(r"Activations are \d\d%: more ranks won't lower this; .*recompute: full", many["advice"])
    split = plan(gptj, 8, "h200", *settings, "parallel.tensor=4")
    assert split["memory_bytes"]["activations"] < 0.29 * few["memory_bytes"]["activations"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("parallel.tensor=3", "does not divide the 8 ranks of a host; use 1, 2, 4 or 8"),
        ("parallel.pipeline=5", "use 1, 2, 3, 4, 6, 8, 12 or 24"),
        ("parallel.shard_group=6", "would straddle hosts of 8 ranks"),
        ("parallel.reduce_dtype=fp16", "gradients vanish"),
    ],
)
def test_degrees_that_do_not_fit_say_which_would(gptj, setting, message):
    arguments = ["--config", gptj, "--ranks", 24, "--device", "h200", "--set", setting]
    assert message in trainer("plan", *arguments, status=2).stderr


def test_a_run_that_cannot_fit_is_refused_with_settings_that_do(gptj, tmp_path):
    settings = ["device=cpu", "memory.limit=120GiB", "memory.recompute=none", "train.micro_batch_size=8"]
    error = train(gptj, *(f"--set={setting}" for setting in settings), cwd=tmp_path, status=2).stderr
    assert "memory.limit is 120 GiB a rank, but this run needs" in error
    assert re.search(r"It fits in \d+ GiB with sharding: none, micro_batch_size: 1", error)
    assert not (tmp_path / "none").exists()


def weights_of(output):
    return load_file(output / "model/model.safetensors")


@exact
@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_an_offloaded_run_that_is_resumed_matches_a_resident_one(tmp_path, offload):
    make_model(tmp_path / "base", "gpt2")
    make_blocks(tmp_path / "train.jsonl", 20 * LENGTH)
    config = write_config(
        tmp_path,
        data={"validation": 0.2},
        train={"steps": 7, "batch_size": 6, "micro_batch_size": 1, "eval_every": 3, "precision": "bf16"},
        optimizer={"lr": 0.01, "schedule": "constant"},
        parallel={"sharding": "zero3"},
        memory={"recompute": "full", "wave": 2},
        checkpoint={"every": 2},
    )
    train(config, ranks=2)
    settings = [f"output={tmp_path / 'offloaded'}", f"memory.offload={offload}", f"memory.offload_path={tmp_path}/disk"]
    for steps in (4, 7):
        train(config, *(f"--set={setting}" for setting in [*settings, f"train.steps={steps}"]), ranks=2)
    torch.testing.assert_close(weights_of(tmp_path / "offloaded"), weights_of(tmp_path / "run"), rtol=0, atol=0)
    assert not list((tmp_path / "disk").iterdir())


def test_bf16_state_adds_up_updates_that_bf16_cannot_hold(tmp_path):
    """Weight decay alone shrinks each weight by a sixteenth of its last place a step, 200 times."""
    make_model(tmp_path / "base", "gptj", dtype=torch.bfloat16)
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    optimizer = {"lr": 1e-12, "weight_decay": 2.5e8, "schedule": "constant", "state": "bf16"}
    train(write_config(tmp_path, train={"steps": 200, "precision": "bf16"}, optimizer=optimizer))
    before = load_file(tmp_path / "base/model.safetensors")["lm_head.weight"].double()
    after = weights_of(tmp_path / "run")["lm_head.weight"].double()
    assert float(after.abs().sum() / before.abs().sum()) == pytest.approx((1 - 2.5e-4) ** 200, rel=3e-3)


@exact
def test_bf16_state_is_the_same_on_replicas_and_across_a_resume(tmp_path):
    make_model(tmp_path / "base", "neox")
    make_blocks(tmp_path / "train.jsonl", 20 * LENGTH)
    optimizer = {"lr": 0.003, "schedule": "constant", "state": "bf16"}
    config = write_config(tmp_path, train={"steps": 6, "precision": "bf16"}, optimizer=optimizer)
    train(config, "--set=parallel.sharding=zero1", "--set=train.clip_norm=0", ranks=2)
    settings = [f"--set=output={tmp_path / 'replicas'}", "--set=parallel.sharding=none", "--set=train.clip_norm=0"]
    for steps in (3, 6):
        train(config, *settings, f"--set=train.steps={steps}", ranks=2)
    torch.testing.assert_close(weights_of(tmp_path / "replicas"), weights_of(tmp_path / "run"), rtol=0, atol=0)


@pytest.mark.skipif(ON_GPU, reason="the allowance for a GPU's runtime is generous")
def test_the_planned_peak_is_just_above_the_measured_one(tmp_path):
    make_blocks(tmp_path / "train.jsonl", 4096)
    model = {"family": "neox", "layers": 8, "hidden": 256, "heads": 4, "vocabulary": 9000, "context": 512}
    config = write_config(tmp_path, data={"sequence_length": 512}, train={"steps": 2, "batch_size": 4})
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"model": model}))
    log = train(config).stderr
    measured = read_metrics(tmp_path / "run")[-1]["peak_memory_bytes"]
    planned = plan(tmp_path / "run/config.yaml", 1, "cpu")
    assert 0 <= planned["peak_memory_bytes"] - measured < planned["memory_bytes"]["runtime"] - (20 << 20)
    assert re.search(r"Peak memory: \d+ MiB measured, \d+ MiB planned", log)


@pytest.mark.skipif(ON_GPU, reason="the shapes' code is oneDNN's")
def test_examples_of_many_lengths_stay_within_the_plan_in_bf16(tmp_path):
    rows = ({"prompt": "a" * (5 + i % 97), "completion": "b" * (5 + i % 193)} for i in range(400))
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "output": str(tmp_path / "run"),
        "model": {"family": "llama", "layers": 1, "hidden": 128, "heads": 4, "context": 512, "tokenizer": "bytes"},
        "data": {"train": str(tmp_path / "train.jsonl"), "prompt": "{prompt}", "completion": "{completion}"},
        "train": {"steps": 40, "batch_size": 2, "precision": "bf16"},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    train(tmp_path / "config.yaml")
    measured = read_metrics(tmp_path / "run")[-1]["peak_memory_bytes"]
    assert measured <= plan(tmp_path / "run/config.yaml", 1, "cpu")["peak_memory_bytes"]


def test_the_manuals_example_is_what_its_command_prints(public_data):
    command, shown = re.findall(r"```(?:sh)?\n(.*?)```", (ROOT / "docs/memory.md").read_text(), re.DOTALL)[:2]
    model = public_data / "model-configs/gpt-j-6b"
    printed = trainer(*command.split()[1:], f"--set=model.path={model}", cwd=ROOT).stdout

    def gibibytes(text):
        rows = re.findall(r"^  (\w+) +([\d.]+) ([MG])iB", text, re.MULTILINE)
        return {name: float(size) / (1024 if unit == "M" else 1) for name, size, unit in rows}

    assert printed.splitlines()[0] == shown.splitlines()[0]
    assert gibibytes(printed) == pytest.approx(gibibytes(shown), rel=0.03, abs=0.5)
