"""Training against Transformers, in float64."""

import math

import pytest
import torch
import transformers
from support.experiments import (
    FAMILIES,
    LENGTH,
    VARIANTS,
    load_model,
    make_blocks,
    make_model,
    mean_loss,
    read_metrics,
    train,
    write_config,
)


def gradient_errors(tmp_path, blocks, ranks=1, **sections):
    """Each tensor's gradient, read off one plain SGD step, against autograd's: the error relative to its largest."""
    # A large rate keeps the step well above the rounding of the weights, but fp16 must still hold the result.
    rate = 8.0 if sections.get("train", {}).get("precision") == "fp16" else 1024.0
    sections["train"] = {"steps": 1, "batch_size": len(blocks), "clip_norm": 0} | sections.get("train", {})
    train(write_config(tmp_path, optimizer={"name": "sgd", "lr": rate}, **sections), ranks=ranks)
    before = load_model(tmp_path / "base")
    after = dict(load_model(tmp_path / "run/model").named_parameters())
    mean_loss(before, blocks).backward()
    return {
        name: float(((p - after[name]) / rate - p.grad).abs().max().detach() / p.grad.abs().max().clamp(min=1e-3))
        for name, p in before.named_parameters()
    }


@pytest.mark.parametrize("family", FAMILIES | VARIANTS)
def test_gradients_match_autograd(tmp_path, family):
    make_model(tmp_path / "base", family)
    errors = gradient_errors(tmp_path, make_blocks(tmp_path / "train.jsonl", 3 * LENGTH + 5))
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.15), ("fp16", 0.02)])
@pytest.mark.parametrize("family", ["gptj", "llama", "gemma2"])
def test_gradients_in_16_bits(tmp_path, family, precision, tolerance):
    make_model(tmp_path / "base", family, dtype=torch.bfloat16)
    blocks = make_blocks(tmp_path / "train.jsonl", 8 * LENGTH)
    errors = gradient_errors(tmp_path, blocks, train={"precision": precision})
    assert max(error for name, error in errors.items() if "k_proj.bias" not in name) < tolerance, errors


def test_logits_far_from_zero_keep_their_precision_in_bf16(tmp_path):
    """Like Pythia's, these lie near 1,000: every token reads one constant channel of the final norm alike."""
    model = load_model(make_model(tmp_path / "base", "neox", dtype=torch.bfloat16))
    with torch.no_grad():
        model.gpt_neox.final_layer_norm.weight[0] = 0
        model.gpt_neox.final_layer_norm.bias[0] = 32
        model.get_output_embeddings().weight[:, 0] = 32
    model.float().save_pretrained(tmp_path / "base")
    blocks = make_blocks(tmp_path / "train.jsonl", 8 * LENGTH)
    train(write_config(tmp_path, train={"precision": "bf16"}))
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(mean_loss(model, blocks).item(), abs=0.01)


def test_a_large_bias_of_the_keys_costs_no_precision_in_bf16(tmp_path):
    """Like Pythia's, it lies in the columns that don't rotate, where it has no effect on the exact result."""
    model = load_model(make_model(tmp_path / "base", "neox", dtype=torch.bfloat16))
    with torch.no_grad():
        for layer in model.gpt_neox.layers:
            layer.attention.query_key_value.bias.view(4, 3, 8)[:, 1, 4:] = 512
    model.float().save_pretrained(tmp_path / "base")
    blocks = make_blocks(tmp_path / "train.jsonl", 8 * LENGTH)
    errors = gradient_errors(tmp_path, blocks, train={"precision": "bf16"})
    assert max(errors.values()) < 0.1, errors


@pytest.mark.parametrize(
    ("family", "dtype", "ranks", "parallel"),
    [
        ("gptj", torch.float16, 3, {"sharding": "fsdp"}),
        ("gpt2", torch.bfloat16, 2, {"sharding": "zero2"}),
        ("neox", torch.float32, 4, {"sharding": "zero3", "tensor": 2}),
        ("llama", torch.float32, 2, {"pipeline": 2}),
        ("gemma", torch.float32, 2, {"tensor": 2}),
        ("olmo2", torch.float32, 4, {"tensor": 4}),
        ("falcon-grouped", torch.float32, 4, {"tensor": 4}),
    ],
)
def test_ranks_load_and_export_their_slices_of_sharded_files(tmp_path, family, dtype, ranks, parallel):
    make_model(tmp_path / "base", family, dtype=dtype, max_shard_size="8KB")
    blocks = make_blocks(tmp_path / "train.jsonl", 4 * LENGTH + 5)
    assert max(gradient_errors(tmp_path, blocks, ranks, parallel=parallel).values()) < 1e-4


ADAMW = {"lr": 3e-3, "betas": [0.8, 0.95], "eps": 1e-5, "weight_decay": 0.3, "warmup": 2}
SGD = {"name": "sgd", "lr": 0.3, "momentum": 0.7, "weight_decay": 0.05, "schedule": "constant", "warmup": 0.25}
RECIPES = [(family, ADAMW) for family in FAMILIES] + [
    ("gptj", SGD),
    ("neox", ADAMW | {"schedule": "cosine", "min_lr": 1e-3}),
]


def reference_optimizer(model, settings, steps):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings["weight_decay"]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if "momentum" in settings:
        optimizer = torch.optim.SGD(groups, settings["lr"], settings["momentum"])
    else:
        optimizer = torch.optim.AdamW(groups, settings["lr"], tuple(settings["betas"]), settings["eps"])
    name = {"constant": "constant_with_warmup", "cosine": "cosine_with_min_lr"}.get(settings.get("schedule"), "linear")
    warmup = settings["warmup"] if settings["warmup"] >= 1 else math.ceil(settings["warmup"] * steps)
    extra = {"min_lr": settings["min_lr"]} if "min_lr" in settings else None
    return optimizer, transformers.get_scheduler(name, optimizer, warmup, steps, extra)


@pytest.mark.parametrize(("family", "settings"), RECIPES)
def test_steps_match_transformers(tmp_path, family, settings):
    """Two epochs of three steps, the last of each short, in micro-batches that don't divide the batch."""
    model = load_model(make_model(tmp_path / "base", family))
    blocks = make_blocks(tmp_path / "train.jsonl", 6 * LENGTH + 7)
    held_out = make_blocks(tmp_path / "validation.jsonl", 4 * LENGTH + 3, seed=1)
    data = {"validation": str(tmp_path / "validation.jsonl")}
    run = {"epochs": 2, "batch_size": 3, "micro_batch_size": 2, "clip_norm": 0.5}
    train(write_config(tmp_path, data=data, train=run, optimizer=settings))

    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    optimizer, schedule = reference_optimizer(model, settings, len(rows))
    for row, first in zip(rows, [0, 3, 6] * 2, strict=True):
        batch = blocks[first : first + 3]
        loss = mean_loss(model, batch)
        loss.backward()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert row["grad_norm"] == pytest.approx(
            float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)), rel=1e-4
        )
        assert row["lr"] == pytest.approx(schedule.get_last_lr()[0])
        assert row["tokens"] == sum(map(len, batch))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    exported = load_model(tmp_path / "run/model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=2e-5)
    (evaluation,) = read_metrics(tmp_path / "run", "eval_loss")
    assert evaluation["eval_perplexity"] == pytest.approx(mean_loss(exported, held_out).exp().item(), rel=1e-5)
