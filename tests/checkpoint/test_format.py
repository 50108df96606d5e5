"""The format of docs/checkpoints.md, read without the trainer, and a checkpoint of each version read by it."""

import json
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.experiments import (
    LENGTH,
    load_model,
    make_blocks,
    make_model,
    mean_loss,
    read_metrics,
    train,
    write_config,
)
from support.reruns import ONE_STEP, assert_same_run, settings, tiny_config, unbroken, weights

BLOCK = 4 << 20
HERE = Path(__file__).parent


def xxh3(content):
    """From xxHash's own program, which the build's environment has."""
    line = subprocess.run(["xxhsum", "-H3"], input=content, capture_output=True, check=True).stdout.decode()
    return line.split()[0].removeprefix("XXH3_")


def read_checkpoint(folder):
    """Verifies every checksum, and joins the parts' pieces."""
    text = (folder / "checkpoint.json").read_bytes()
    assert xxh3(text) == (folder / "checkpoint.xxh3").read_text()
    manifest = json.loads(text)
    assert xxh3((folder / "config.yaml").read_bytes()) == manifest["config_checksum"]
    pieces = defaultdict(dict)
    for rank, part in enumerate(manifest["parts"]):
        path = folder / f"part-{rank:05}.safetensors"
        content = path.read_bytes()
        sums = [xxh3(content[at : at + BLOCK]) for at in range(0, len(content), BLOCK)]
        assert part == {"bytes": len(content), "checksums": sums}
        for key, tensor in load_file(path).items():
            name, first = key.rsplit("@", 1)
            pieces[name][int(first)] = tensor
    return manifest, {name: torch.cat([parts[first] for first in sorted(parts)]) for name, parts in pieces.items()}


def test_a_checkpoint_holds_pytorchs_weights_and_moments(tmp_path):
    # Wide enough for a part of several blocks.
    make_model(tmp_path / "base", "gptj", n_inner=8000)
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    optimizer = {"lr": 1e-3, "eps": 1e-4, "schedule": "constant"}
    config = write_config(tmp_path, train={"steps": 2, "clip_norm": 0}, optimizer=optimizer)
    train(config, *settings("parallel.sharding=zero3"), ranks=2)
    train(config, *settings("train.steps=3"))

    model = load_model(tmp_path / "base")
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4, weight_decay=0)
    for _ in range(3):
        adam.zero_grad()
        mean_loss(model, blocks).backward()
        adam.step()
    manifest, saved = read_checkpoint(tmp_path / "run/checkpoints/step-3")
    assert (manifest["format"], manifest["step"], manifest["updates"]) == (2, 3, 3)
    assert len(manifest["parts"][0]["checksums"]) > 2
    assert len(saved) == 3 * len(list(model.parameters()))
    for name, parameter in model.named_parameters():
        if ".mlp.fc_in." not in name and "lm_head" not in name:
            continue  # Others are kept in another order.
        state = adam.state[parameter]
        for field, expected in dict(master=parameter, moment1=state["exp_avg"], moment2=state["exp_avg_sq"]).items():
            expected = expected.detach().flatten()
            assert (saved[f"{field}/{name}"] - expected).abs().max() < 1e-3 * expected.abs().max(), (field, name)


@pytest.mark.parametrize(
    ("assignments", "dtype"),
    [
        (("train.precision=bf16", "optimizer.state=bf16"), torch.bfloat16),
        (("train.precision=bf16", "optimizer.state=bf16", "memory.offload=all"), torch.bfloat16),
        (("train.precision=bf16",), torch.float32),
        (("train.precision=fp16",), torch.float32),
    ],
)
def test_tensors_are_stored_in_the_type_that_they_have_and_lose_nothing(tmp_path, assignments, dtype):
    # The odd width leaves tensors that end between two words.
    config = tiny_config(tmp_path, model={"mlp": 37}, train={"steps": 3})
    arguments = settings(*assignments)
    train(config, *arguments, *ONE_STEP, status=75)
    (folder,) = (tmp_path / "run/checkpoints").iterdir()
    assert {tensor.dtype for tensor in read_checkpoint(folder)[1].values()} == {dtype}
    train(config, *arguments)
    assert_same_run(tmp_path / "run", unbroken(config, *arguments))


def resume_stored(name, folder):
    """Two ranks wrote each stored checkpoint, after two steps of its config. Returns its format and its tensors."""
    shutil.copytree(HERE / name, folder)
    manifest, stored = read_checkpoint(folder / "run/checkpoints/step-2")
    assert "Resuming" in train("config.yaml", cwd=folder).stderr
    return manifest["format"], stored


def test_format_1_resumes(tmp_path):
    folder = tmp_path / "stored"
    assert resume_stored("format-1", folder)[0] == 1
    train("config.yaml", *settings("output=unbroken"), cwd=folder)
    ours, theirs = ([row["loss"] for row in read_metrics(folder / name)] for name in ("run", "unbroken"))
    assert ours == pytest.approx(theirs[2:], rel=1e-4)
    torch.testing.assert_close(weights(folder / "run"), weights(folder / "unbroken"), atol=1e-4, rtol=0)


def test_bf16_state_resumes_alike_from_both_formats(tmp_path):
    first, wide = resume_stored("format-1-bf16", tmp_path / "1")
    second, narrow = resume_stored("format-2", tmp_path / "2")
    assert (first, second) == (1, 2)
    assert {tensor.dtype for tensor in narrow.values()} == {torch.bfloat16}
    torch.testing.assert_close({name: tensor.float() for name, tensor in narrow.items()}, wide, atol=0, rtol=0)
    assert_same_run(tmp_path / "2/run", tmp_path / "1/run")


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    shutil.copytree(HERE / "format-2", tmp_path, dirs_exist_ok=True)
    folder = tmp_path / "run/checkpoints/step-2"
    (folder / "checkpoint.json").write_bytes(b'{"format": 3}')
    (folder / "checkpoint.xxh3").write_text(xxh3(b'{"format": 3}'))
    assert "is a checkpoint of format 3" in train("config.yaml", cwd=tmp_path, status=2).stderr
    assert folder.exists()
