"""A ruined run never looks like a success."""

import re
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.experiments import LENGTH, evaluate, make_blocks, make_model, read_metrics, train, write_config
from support.private_runs import private_config
from support.programs import trainer
from support.reruns import ONE_STEP, checkpoints, settings, tiny_config


def advice_in(log):
    return shlex.split(re.search(r"add to the same command: (--restart(?: --set \S+=[\w.+-]*\w)+)", log)[1])


def validated(folder):
    return {"validation": str(folder / "validation.jsonl")}


RUINS = {
    "infinite weights": (tiny_config, ["optimizer.lr=1e39", "train.steps=1"]),
    "infinite weights, unsaved": (tiny_config, ["optimizer.lr=1e39", "train.steps=1", "checkpoint.every=never"]),
    "weights whose loss is NaN": (tiny_config, ["optimizer.lr=1e25", "train.steps=1", "optimizer.name=sgd"]),
    "fp16": (tiny_config, ["optimizer.lr=1e5", "train.steps=1", "train.precision=fp16"]),
    "a NaN on the way": (tiny_config, ["optimizer.lr=1e25", "optimizer.min_lr=1e24", "checkpoint.every=1"]),
    "an adapter": (tiny_config, ["optimizer.lr=1e39", "train.steps=1", "lora.rank=2", "checkpoint.every=never"]),
    "a huge loss after one step": (tiny_config, ["optimizer.lr=30", "train.steps=1"]),
    "a huge loss after a few": (tiny_config, ["optimizer.lr=30"]),
    "private, NaN": (private_config, ["optimizer.lr=1e12"]),
    "private, huge": (private_config, ["optimizer.lr=30"]),
}


@pytest.mark.parametrize("ruin", RUINS)
def test_a_ruined_run_exports_nothing_and_its_advice_works(tmp_path, ruin):
    make_config, changes = RUINS[ruin]
    config, flags = make_config(tmp_path), settings(*changes)
    for _ in range(2):
        log = train(config, *flags, status=1).stderr
        assert [*tmp_path.glob("run/model"), *tmp_path.glob("run/adapter"), *tmp_path.rglob("*.partial")] == []
    train(config, *flags, *advice_in(log))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_validation_loss_far_above_the_start_fails_every_time_and_the_checkpoint_stays(tmp_path, ranks):
    config = tiny_config(tmp_path, data=validated(tmp_path), optimizer={"lr": 30}, parallel={"pipeline": ranks})
    for _ in range(2):
        assert "diverged: step 7 has validation loss" in train(config, ranks=ranks, status=1).stderr
        assert checkpoints(tmp_path / "run") == ["step-7"] and not (tmp_path / "run/model").exists()
    export = ("export", "--to", tmp_path / "out", "--from")
    assert "name one of its checkpoints" in trainer(*export, tmp_path / "run", status=2).stderr
    assert "had diverged" in trainer(*export, tmp_path / "run/checkpoints/step-7").stderr


def test_a_long_run_ends_soon_after_it_diverges_and_keeps_a_checkpoint_from_before(tmp_path):
    config = tiny_config(tmp_path, train={"steps": 1000}, optimizer={"lr": 30}, checkpoint={"every": 1})
    assert "the last 20 steps were all above 20" in train(config, status=1).stderr
    assert checkpoints(tmp_path / "run") == ["step-1", "step-19", "step-20"]


def test_a_model_that_starts_with_a_huge_loss_has_not_diverged(tmp_path):
    make_model(tmp_path / "base", "gptj", initializer_range=10.0)
    make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    config = write_config(tmp_path, train={"steps": 25})
    train(config, *ONE_STEP, status=75)
    train(config)
    assert min(row["loss"] for row in read_metrics(tmp_path / "run")) > 40


def test_the_last_lines_name_a_better_step_and_export_it(tmp_path):
    # Five random blocks are soon learnt by heart, and the loss on others rises.
    config = tiny_config(
        tmp_path, data=validated(tmp_path), train={"steps": 30, "eval_every": 3}, optimizer={"lr": 0.05}
    )
    log = train(config).stderr
    best = min(read_metrics(tmp_path / "run", "eval_loss"), key=lambda row: row["eval_loss"])
    assert f"The best validation loss was {best['eval_loss']:.4f}, at step {best['step']};" in log
    *command, folder = shlex.split(re.search("Export it: +trainer (.*)", log)[1])
    trainer(*command, folder)
    assert evaluate(config, "--model", folder)["loss"] == pytest.approx(best["eval_loss"], rel=1e-5)
    assert "has no checkpoint" in train(config, "--restart", *settings("checkpoint.every=never")).stderr


def test_the_last_lines_say_whether_the_base_was_better(tmp_path):
    config = tiny_config(tmp_path, data=validated(tmp_path), train={"steps": 30}, optimizer={"lr": 0.05})
    start = evaluate(config)["loss"]
    train(config, *ONE_STEP, status=75)
    assert f"was better before training: its validation loss was {start:.4f}" in train(config).stderr.splitlines()[-1]
    log = train(config, "--restart", *settings(f"data.validation={tmp_path}/train.jsonl")).stderr
    assert "better" not in log and "best" not in log
    log = train(config, "--restart", *settings("data.validation=null", "optimizer.lr=0.4", "train.steps=2")).stderr
    assert "the loss on its first sequences rose" in log.splitlines()[-1]


def test_export_and_eval_refuse_numbers_that_are_not_finite(tmp_path):
    path = make_model(tmp_path / "base", "gptj") / "model.safetensors"
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    command = ("export", "--from", path.parent, "--to", tmp_path / "out")
    save_file(load_file(path) | {"lm_head.bias": torch.full((61,), 65520.0)}, path)
    assert "lm_head.bias has values too large for fp16" in trainer(*command, "--dtype", "fp16", status=1).stderr
    save_file(load_file(path) | {"lm_head.bias": torch.full((61,), float("nan"))}, path)
    assert "lm_head.bias has values that are not finite" in trainer(*command, status=1).stderr
    assert not (tmp_path / "out").exists()
    config = write_config(tmp_path, data={"validation": str(tmp_path / "train.jsonl")})
    assert "nan" in trainer("eval", "--config", config, "--json", status=1).stderr
    assert "the fault lies in the starting weights" in train(config, status=1).stderr
