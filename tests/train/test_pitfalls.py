"""Faults in loading and in precision that users of other trainers have met."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.experiments import (
    LENGTH,
    VOCABULARY,
    load_model,
    make_blocks,
    make_model,
    mean_loss,
    read_metrics,
    train,
    write_config,
)
from support.programs import MPIRUN, ON_GPU, run, trainer

STILL = {"train": {"steps": 1}, "optimizer": {"lr": 0}}


def test_a_padded_vocabulary_does_not_shrink_to_the_tokenizer(tmp_path):
    base = load_model(make_model(tmp_path / "base", "gptj", vocab_size=300))
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    train(write_config(tmp_path, model={"tokenizer": "bytes"}, **STILL))
    torch.testing.assert_close(load_model(tmp_path / "run/model").state_dict(), base.state_dict(), rtol=0, atol=0)


def test_a_vocabulary_grows_in_the_embedding_the_head_and_its_bias(tmp_path):
    base = load_model(make_model(tmp_path / "base", "gptj")).state_dict()
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    config = write_config(tmp_path, model={"tokenizer": "bytes"}, parallel={"sharding": "zero3"}, **STILL)
    warning = train(config, "--set", "train.freeze=[lm_head.weight]", ranks=2).stderr
    assert "new tokens will all stay alike in lm_head.weight;" in warning
    grown = load_model(tmp_path / "run/model").state_dict()
    for name in ("transformer.wte.weight", "lm_head.weight", "lm_head.bias"):
        assert len(grown[name]) == 257
        assert torch.equal(grown[name][:VOCABULARY], base[name])
        assert (grown[name][VOCABULARY:] - base[name].mean(0)).abs().max() < 1e-6


def test_tied_embeddings_stay_one_tensor_with_both_gradients(tmp_path):
    before = load_model(make_model(tmp_path / "base", "gpt2"))
    blocks = make_blocks(tmp_path / "train.jsonl", 4 * LENGTH)
    step = {"train": {"steps": 1, "clip_norm": 0}, "optimizer": {"name": "sgd", "lr": 1}}
    train(write_config(tmp_path, parallel={"sharding": "fsdp"}, **step), ranks=2)
    assert "lm_head.weight" not in load_file(tmp_path / "run/model/model.safetensors")
    after = load_model(tmp_path / "run/model")
    assert after.lm_head.weight is after.transformer.wte.weight
    mean_loss(before, blocks).backward()
    torch.testing.assert_close(
        before.lm_head.weight - after.lm_head.weight, before.lm_head.weight.grad, rtol=0, atol=1e-6
    )


def test_updates_below_a_step_of_bf16_add_up(tmp_path):
    """AdamW moves a weight by about its rate a step. Between 1 and 2, bf16 values lie 78 such moves apart."""
    before = load_model(make_model(tmp_path / "base", "gptj", dtype=torch.bfloat16)).transformer.ln_f.weight
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    settings = {"steps": 78, "precision": "bf16", "freeze": ["*"], "unfreeze": ["*.ln_f.weight"]}
    train(write_config(tmp_path, train=settings, optimizer={"lr": 1e-4, "schedule": "constant"}))
    moves = (load_model(tmp_path / "run/model").transformer.ln_f.weight - before).abs()
    assert moves[before > 1].median() == 2**-7


def test_frozen_tensors_of_a_16_bit_run_are_exported_bit_for_bit(tmp_path):
    base = make_model(tmp_path / "base", "neox", dtype=torch.bfloat16)
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    train(write_config(tmp_path, train={"precision": "bf16", "freeze": ["*.layers.0.*"]}, optimizer={"lr": 0.1}))
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "run/model"))
    assert {name for name in before if torch.equal(before[name], after[name])} == {n for n in before if ".0." in n}


def test_rotary_angles_are_fp32_whatever_the_run_and_the_file_hold(tmp_path):
    """Far into a sequence, angles in 16 bits are wrong by whole radians, and the scores' gradients with them."""
    length = 1024
    base = make_model(tmp_path / "base", "neox", torch.bfloat16, max_position_embeddings=length, rotary_pct=1.0)
    before = load_model(base)
    tensors = load_file(base / "model.safetensors")
    tensors["gpt_neox.layers.0.attention.rotary_emb.inv_freq"] = torch.zeros(4, dtype=torch.float16)
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    ids = sum(make_blocks(tmp_path / "train.jsonl", length), [])
    step = {"train": {"steps": 1, "clip_norm": 0, "precision": "bf16"}, "optimizer": {"name": "sgd", "lr": 4096}}
    train(write_config(tmp_path, data={"sequence_length": length}, **step))
    name = "gpt_neox.layers.0.attention.query_key_value.weight"
    weight = before.get_parameter(name)
    ours = (weight - load_model(tmp_path / "run/model").get_parameter(name)) / 4096

    def error():
        (gradient,) = torch.autograd.grad(mean_loss(before, [ids]), weight)
        queries_and_keys = torch.arange(len(weight)) % 24 < 16
        return (ours - gradient)[queries_and_keys].norm() / gradient[queries_and_keys].norm()

    assert error() < 0.03
    angles = (torch.arange(length)[:, None] * before.gpt_neox.rotary_emb.inv_freq).bfloat16().double().repeat(1, 1, 2)
    before.gpt_neox.rotary_emb.forward = lambda *_, **__: (angles.cos(), angles.sin())
    assert error() > 0.1


@pytest.mark.skipif(ON_GPU, reason="several ranks on one GPU need a wrapper of their own")
def test_each_rank_reads_only_its_slice(tmp_path):
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    config = write_config(tmp_path, data={"validation": str(tmp_path / "train.jsonl")}, parallel={"sharding": "zero3"})

    def bytes_read(width):
        """By the file's size, then for each rank. A shell's count includes the children that it has waited for."""
        model = make_model(tmp_path / f"base-{width}", "gptj", n_embd=128, n_inner=width)
        launcher = [*MPIRUN, "-np", "2", "sh", "-c", '"$@" && grep rchar /proc/$$/io', "sh"]
        counts = run("trainer", "eval", "--config", config, "--model", model, launcher=launcher).stdout
        return torch.tensor(
            [(model / "model.safetensors").stat().st_size, *map(int, re.findall(r"rchar: (\d+)", counts))]
        )

    size, *read = (bytes_read(8192) - bytes_read(32)).tolist()
    assert read == pytest.approx([size / 2, size / 2], rel=0.05)


def test_a_missing_an_extra_and_a_misshapen_tensor_are_named(tmp_path):
    path = make_model(tmp_path / "base", "gptj") / "model.safetensors"
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    tensors, name = load_file(path), "transformer.h.1.mlp.fc_in.weight"
    for changed, message in [
        ({key: tensor for key, tensor in tensors.items() if key != name}, f"lacks tensor {name}"),
        (tensors | {"score.weight": torch.zeros(2)}, "holds the tensor score.weight"),
        (
            tensors | {name: torch.zeros(24, 37)},
            f"{name} has the shape [24, 37], but the model's config calls for [37, 24]",
        ),
    ]:
        save_file(changed, path)
        assert message in train(write_config(tmp_path), status=2).stderr
        assert message in trainer("prepare", "--config", tmp_path / "config.yaml", status=2).stderr


def test_a_pytorch_file_trains_like_safetensors(tmp_path):
    base = make_model(tmp_path / "base", "gpt2")
    make_blocks(tmp_path / "train.jsonl", 4 * LENGTH)
    config = write_config(tmp_path, train={"batch_size": 2}, optimizer={"lr": 0.01})
    train(config, "--set", f"output={tmp_path}/first")
    torch.save(load_model(base, torch.float32).state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    train(config)
    first, second = tmp_path / "first", tmp_path / "run"
    assert [row["loss"] for row in read_metrics(first)] == [row["loss"] for row in read_metrics(second)]
    assert (first / "model/model.safetensors").read_bytes() == (second / "model/model.safetensors").read_bytes()
