"""A run that was interrupted ends as an unbroken one does."""

import shutil
import subprocess
import sys

import pytest
import torch
from support.experiments import read_metrics, train
from support.programs import BIN, ON_GPU, ROOT
from support.reruns import (
    ONE_STEP,
    assert_same_run,
    checkpoints,
    history,
    running,
    settings,
    tiny_config,
    unbroken,
    weights,
)

bit_exact = pytest.mark.skipif(ON_GPU, reason="a GPU's attention does not sum in a fixed order")


@bit_exact
@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"precision": "fp32", "eval_every": 2}, "data": {"validation": 0.2}},
        {"train": {"precision": "bf16"}},
        {"train": {"precision": "fp16", "batch_size": 1}, "data": {"sequence_length": 2, "max_sequences": 3}},
        {"train": {"precision": "bf16"}, "lora": {"rank": 2, "dropout": 0.1}},
        {"train": {"freeze": ["transformer.h.0.*"]}, "optimizer": {"name": "sgd", "momentum": 0.9}},
        {"train": {"precision": "bf16"}, "optimizer": {"state": "bf16"}},
        {"train": {"precision": "bf16"}, "memory": {"offload": "all", "offload_path": "~/offload"}},
    ],
    ids=["fp32", "bf16", "fp16", "lora", "frozen-sgd", "bf16-state", "offload"],
)
def test_resuming_after_every_step_changes_no_bit(tmp_path, sections):
    config = tiny_config(tmp_path, model={"dropout": 0.1}, **sections)
    for step in range(1, 7):
        assert f"Stopped at step {step} of 7" in train(config, *ONE_STEP, status=75).stderr
    train(config, *ONE_STEP)
    assert_same_run(tmp_path / "run", unbroken(config))
    if sections["train"].get("precision") == "fp16":
        assert {row.get("skipped", False) for row in history(tmp_path / "run")} == {True, False}


@pytest.mark.skipif(ON_GPU, reason="eight ranks do not share one card")
def test_any_number_of_ranks_and_any_layout_resumes_any_other(tmp_path):
    # A large eps keeps Adam from blowing up the rounding of gradients that are all but zero.
    model = {"dropout": 0.1, "family": "llama", "tied": True}
    config = tiny_config(tmp_path, model=model, train={"steps": 5, "batch_size": 4}, optimizer={"eps": 1e-4})
    for ranks, layout in [
        (1, []),
        (2, ["parallel.sharding=none"]),
        (3, ["parallel.sharding=zero3"]),
        (8, ["parallel.tensor=2", "parallel.pipeline=2", "parallel.sharding=zero1"]),
    ]:
        train(config, *ONE_STEP, *settings(*layout), ranks=ranks, status=75)
    train(config)
    expected = unbroken(config)
    for key in ("loss", "grad_norm"):
        ours, theirs = ([row[key] for row in read_metrics(output)] for output in (tmp_path / "run", expected))
        assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(expected), atol=2e-5, rtol=0)


@bit_exact
@pytest.mark.parametrize("offload", ["none", "all"])
def test_a_checkpoint_holds_its_own_step_though_training_goes_on(tmp_path, offload):
    # Wide enough that the next update comes long before the writer is done.
    sections = dict(model={"hidden": 256}, train={"steps": 2}, checkpoint={"every": 1}, memory={"offload": offload})
    config, output = tiny_config(tmp_path, optimizer={"schedule": "constant"}, **sections), tmp_path / "run"
    with running(config, "train", *settings(f"train.steps={10**6}", "checkpoint.keep=1000"), steps=3):
        pass
    at_rest = unbroken(config)
    part = "checkpoints/step-2/part-00000.safetensors"
    assert (output / part).read_bytes() == (at_rest / part).read_bytes()


def test_what_was_left_open_is_as_recorded(tmp_path):
    config = tiny_config(tmp_path, train={"batch_size": 3, "precision": "bf16"})
    train(config, *ONE_STEP, status=75)
    train(config, *settings("train.batch_size=null", "train.precision=auto"))
    recorded = (tmp_path / "run/config.yaml").read_text()
    assert "batch_size: 3" in recorded and "precision: bf16" in recorded


def flip_a_bit(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a bit of the data": ("part-00000.safetensors", flip_a_bit),
    "a bit of the header": ("part-00000.safetensors", lambda path: flip_a_bit(path, 100)),
    "a short part": ("part-00000.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4])),
    "no part": ("part-00000.safetensors", lambda path: path.unlink()),
    "the format's number": ("checkpoint.json", lambda path: flip_a_bit(path, path.read_text().index("1"))),
    "an empty manifest": ("checkpoint.json", lambda path: path.write_text("")),
    "the config": ("config.yaml", flip_a_bit),
}


@bit_exact
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, damage):
    config, output = tiny_config(tmp_path), tmp_path / "run"
    for _ in range(2):
        train(config, *ONE_STEP, status=75)
    name, spoil = DAMAGE[damage]
    spoil(output / "checkpoints/step-2" / name)
    log = train(config).stderr
    assert f"step-2/{name}" in log and f"Resuming from {output}/checkpoints/step-1." in log
    assert checkpoints(output) == ["step-2.damaged", "step-7"]
    assert_same_run(output, unbroken(config))


@bit_exact
def test_with_no_whole_checkpoint_the_run_starts_over(tmp_path):
    config = tiny_config(tmp_path)
    train(config, *ONE_STEP, status=75)
    (tmp_path / "run/checkpoints/step-1/checkpoint.json").unlink()
    assert "starts over" in train(config).stderr
    assert_same_run(tmp_path / "run", unbroken(config))


@bit_exact
def test_what_a_killed_job_left_half_written_is_cleared_away(tmp_path):
    config, output = tiny_config(tmp_path), tmp_path / "run"
    train(config, *ONE_STEP, status=75)
    shutil.copytree(output / "checkpoints/step-1", output / "checkpoints/.step-3.0123456789abcdef.partial")
    (output / ".model.0123456789abcdef.partial").mkdir()
    with (output / "metrics.jsonl").open("a") as file:
        file.write('{"step":2,"loss":1.0}\n{"step":3,"lo')
    train(config)
    assert list(output.rglob("*.partial")) == []
    assert_same_run(output, unbroken(config))


@bit_exact
def test_a_checkpoint_alone_is_enough(tmp_path):
    config = tiny_config(tmp_path)
    train(config, *ONE_STEP, status=75)
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "copy/checkpoints")
    train(config, *settings(f"output={tmp_path}/copy", "optimizer.lr=1"), status=2)
    train(config, *settings(f"output={tmp_path}/copy"))
    assert history(tmp_path / "copy") == history(unbroken(config))[1:]


def test_the_newest_and_the_best_are_kept(tmp_path):
    # Five random blocks are soon learnt by heart, and the loss on others rises.
    data = {"validation": str(tmp_path / "validation.jsonl")}
    config = tiny_config(
        tmp_path, data=data, train={"steps": 20, "eval_every": 3}, optimizer={"lr": 0.05}, checkpoint={"every": 2}
    )
    output = tmp_path / "run"
    for _ in range(9):
        train(config, *ONE_STEP, status=75)
    best = min(read_metrics(output, "eval_loss"), key=lambda row: row["eval_loss"])["step"]
    assert best < 8 and checkpoints(output) == [f"step-{best}", "step-8", "step-9"]
    train(config)
    assert checkpoints(output) == ["step-20", f"step-{best}"]


@pytest.mark.parametrize(("every", "saved"), [("never", []), ("0.001s", ["step-7"]), ("30m", ["step-7"])])
def test_a_finished_run_keeps_one_checkpoint(tmp_path, every, saved):
    train(tiny_config(tmp_path, checkpoint={"every": every}))
    assert checkpoints(tmp_path / "run") == saved


@bit_exact
def test_ranks_are_killed_at_random_moments(tmp_path):
    command = [sys.executable, ROOT / "scripts/kill_test.py", "--trainer", BIN / "trainer", "--scratch", tmp_path]
    done = subprocess.run([*command, "--kills", "4"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.startswith("4 kills"), done.stdout + done.stderr
