"""Signals, failing saves and numbers that are not finite."""

import os
import re
import resource
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.experiments import LENGTH, make_blocks, make_model, read_metrics, train, write_config
from support.programs import MPIRUN, ON_GPU, trainer
from support.reruns import (
    ENDLESS,
    ONE_STEP,
    checkpoints,
    contents,
    rank_process,
    running,
    settings,
    tiny_config,
    wait_until,
    weights,
)

TWO_RANKS = [*MPIRUN, "-np", "2"]
on_the_cpu = pytest.mark.skipif(ON_GPU, reason="starts two ranks without a card for each")


def assert_stopped_with_a_checkpoint(process, output):
    assert process.wait(60) == 75
    steps = [row["step"] for row in read_metrics(output)]
    assert steps == list(range(1, len(steps) + 1))
    assert checkpoints(output) == [f"step-{len(steps)}"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_stops_even_if_it_comes_twice(tmp_path, number):
    with running(tiny_config(tmp_path, train=ENDLESS, checkpoint={"every": "never"})) as process:
        process.send_signal(number)
        process.send_signal(number)
        assert_stopped_with_a_checkpoint(process, tmp_path / "run")


@on_the_cpu
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    with running(tiny_config(tmp_path, train=ENDLESS), launcher=TWO_RANKS) as mpirun:
        os.kill(rank_process(mpirun, 1), signal.SIGTERM)
        assert_stopped_with_a_checkpoint(mpirun, tmp_path / "run")


@on_the_cpu
def test_sigterm_to_the_launcher_saves_and_stops(tmp_path):
    with running(tiny_config(tmp_path, train=ENDLESS), "launch", "--ranks", "2") as launcher:
        launcher.terminate()
        assert_stopped_with_a_checkpoint(launcher, tmp_path / "run")


@on_the_cpu
def test_a_rank_that_cannot_write_ends_all_and_harms_no_checkpoint(tmp_path):
    config, output = tiny_config(tmp_path, train=ENDLESS, checkpoint={"every": 2}), tmp_path / "run"
    # A file that passes the limit fails as on a full disk.
    with running(config, launcher=TWO_RANKS) as mpirun:
        wait_until(lambda: len(list(output.glob("checkpoints/step-*"))) >= 2)
        resource.prlimit(rank_process(mpirun, 1), resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert mpirun.wait(60) == 1
    failure = re.search(r"cannot save step (\d+): .*File too large.*on rank 1", (tmp_path / "log").read_text())
    step = int(failure[1])
    assert set(checkpoints(output)) == {f"step-{step - 4}", f"step-{step - 2}"}
    log = train(config, *ONE_STEP, status=75).stderr
    assert f"step-{step - 2}." in log and "damaged" not in log


def edited_base(folder, name, edit, tokens=5 * LENGTH):
    """Makes a GPT-J, changes one of its tensors in place, and returns the blocks of its data."""
    path = make_model(folder / "base", "gptj") / "model.safetensors"
    blocks = make_blocks(folder / "train.jsonl", tokens)
    tensors = load_file(path)
    edit(tensors[name], blocks)
    save_file(tensors, path, {"format": "pt"})
    return blocks


def test_a_loss_that_is_not_finite_reaches_no_checkpoint(tmp_path):
    def poison_the_third_block(embedding, blocks):
        embedding[min(set(blocks[2]) - {*blocks[0], *blocks[1]})] = float("nan")

    edited_base(tmp_path, "transformer.wte.weight", poison_the_third_block)
    config = write_config(tmp_path, train={"batch_size": 1, "freeze": ["*.wte.*"]}, checkpoint={"every": 1})
    assert re.search(r"step 3 has loss -?nan", train(config, status=1).stderr)
    assert checkpoints(tmp_path / "run") == ["step-1", "step-2"]
    saved = load_file(tmp_path / "run/checkpoints/step-2/part-00000.safetensors")
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert not (tmp_path / "run/model").exists()


def test_weights_that_an_update_made_infinite_are_not_saved(tmp_path):
    config = tiny_config(tmp_path, optimizer={"name": "sgd", "lr": 1e39, "warmup": 1})
    train(config, *ONE_STEP, status=75)
    before = contents(tmp_path / "run/checkpoints")
    assert "is no longer finite" in train(config, *ONE_STEP, status=1).stderr
    assert contents(tmp_path / "run/checkpoints") == before


def test_fp16_skips_the_same_steps_when_only_one_stage_overflows(tmp_path):
    # The first norm magnifies the gradient of small embeddings, and of nothing after them.
    edited_base(tmp_path, "transformer.wte.weight", lambda embedding, _: embedding.mul_(0.001))
    config = write_config(tmp_path, train={"precision": "fp16", "steps": 12, "batch_size": 2}, optimizer={"lr": 1e-3})
    log = train(config).stderr
    skipped = [row["step"] for row in read_metrics(tmp_path / "run", "skipped")]
    assert skipped[:2] == [1, 2] and len(skipped) < 12 and f"{len(skipped)} of 12 steps overflowed" in log

    two = settings(f"output={tmp_path}/two", "parallel.pipeline=2", "train.steps=2")
    assert "every step overflowed fp16" in train(config, *two, ranks=2, status=1).stderr
    assert not (tmp_path / "two/model").exists()
    trainer("export", "--from", tmp_path / "two", "--to", tmp_path / "two/model")
    assert [row["loss_scale"] for row in read_metrics(tmp_path / "two", "skipped")] == [2**15, 2**14]
    base = {name: tensor.half() for name, tensor in load_file(tmp_path / "base/model.safetensors").items()}
    torch.testing.assert_close(weights(tmp_path / "two"), base, atol=0, rtol=0)


def test_a_collapsing_loss_scale_stops_with_advice(tmp_path):
    edited_base(tmp_path, "lm_head.weight", lambda head, _: head.mul_(1e7))
    log = train(write_config(tmp_path, train={"precision": "fp16", "steps": 40}), status=1).stderr
    assert "after 16 skipped steps" in log and "--restart --set train.precision=" in log
