"""Freezing, LoRA and NF4 against Transformers, PEFT and bitsandbytes, in float64."""

import json
import math
from fnmatch import fnmatch

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import NF4_LEVELS, load_adapter, make_adapter
from support.experiments import (
    FAMILIES,
    LENGTH,
    load_model,
    make_blocks,
    make_model,
    mean_loss,
    read_metrics,
    train,
    write_config,
)
from support.programs import trainer

RATE = 1024.0


def take_plain_step(folder, ranks=1, **sections):
    """One SGD step, from which the gradients can be read. Returns its blocks."""
    blocks = make_blocks(folder / "train.jsonl", 3 * LENGTH + 5)
    sections["train"] = {"steps": 1, "batch_size": len(blocks), "clip_norm": 0} | sections.get("train", {})
    train(write_config(folder, optimizer={"name": "sgd", "lr": RATE}, **sections), ranks=ranks)
    return blocks


def assert_stepped(before, after, blocks):
    """What requires a gradient has moved by autograd's, and the rest not at all."""
    mean_loss(before, blocks).backward()
    after = dict(after.named_parameters())
    for name, p in before.named_parameters():
        if p.grad is None:
            assert torch.equal(p, after[name]), name
        else:
            assert ((p - after[name]) / RATE - p.grad).abs().max() < 1e-4 * p.grad.abs().max().clamp(min=1e-3), name


@pytest.mark.parametrize(
    ("family", "freeze", "unfreeze", "ranks"),
    [
        ("gptj", ["*.k_proj.*", "*.0.mlp.fc_in.weight", "*.1.mlp.fc_out.bias", "lm_head.weight"], [], 2),
        ("gpt2", ["*.wte.*", "*.c_attn.weight", "*.ln_2.bias"], ["*.1.attn.*"], 1),
        ("neox", ["*.embed_in.*", "*.layers.0.*", "*.query_key_value.bias"], [], 1),
        ("qwen3", ["*"], ["*.1.self_attn.k_norm.*", "*.1.mlp.up_proj.*"], 1),
    ],
)
def test_gradients_with_frozen_tensors(tmp_path, family, freeze, unfreeze, ranks):
    before = load_model(make_model(tmp_path / "base", family))
    for name, parameter in before.named_parameters():
        frozen, excepted = (any(fnmatch(name, glob) for glob in globs) for globs in (freeze, unfreeze))
        parameter.requires_grad = excepted or not frozen
    blocks = take_plain_step(
        tmp_path, ranks, train={"freeze": freeze, "unfreeze": unfreeze}, parallel={"sharding": "zero3"}
    )
    assert_stepped(before, load_model(tmp_path / "run/model"), blocks)


PATTERNS = {"rank_pattern": {"0.mlp.dense_4h_to_h": 1, "dense.*": 4}, "alpha_pattern": {"query_key_value": 2.5}}
ADAPTERS = [(family, {}, {}) for family in FAMILIES if family not in ("gpt2-untied", "llama3")] + [
    ("gptj", {"target_modules": ["q_proj", "lm_head", "no_such_module"], "use_rslora": True}, {"sharding": "zero3"}),
    ("neox", {"target_modules": ["query_key_value", "dense"], "modules_to_save": ["lm_head"]}, {"tensor": 2}),
    ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]}, {"pipeline": 2}),
    (
        "llama",
        {"trainable_token_indices": [40, 3, 4, 60, 29, 31, 30], "target_modules": r".*\.1\..*(q|down)_proj"},
        {"tensor": 2},
    ),
    ("neox", {"trainable_token_indices": {"embed_in": [9, 55, 2], "lm_head": [17, 49]}} | PATTERNS, {"pipeline": 2}),
    ("gpt2", {"trainable_token_indices": [55, 49], "rank_pattern": {"c_attn": 1}, "use_rslora": True}, {}),
]


@pytest.mark.parametrize(("family", "options", "parallel"), ADAPTERS)
def test_an_adapter_from_peft_trains_on_with_its_gradients(tmp_path, family, options, parallel):
    base = make_model(tmp_path / "base", family)
    start = make_adapter(tmp_path / "start", base, **options)
    blocks = take_plain_step(tmp_path, 2 if parallel else 1, model={"path": str(start)}, parallel=parallel)
    assert_stepped(load_adapter(start, base), load_adapter(tmp_path / "run/adapter", base), blocks)


@pytest.mark.parametrize(
    ("family", "targets", "unfreeze", "tokenizer"),
    [
        ("gpt2", ["all-linear"], ["*.wte.*", "*.ln_1.*", "*.0.mlp.c_fc.*"], None),
        ("gptj", ["q_proj", "fc_out"], ["*.bias"], "bytes"),
        ("neox", ["query_key_value", "embed_out"], ["*.embed_in.*"], "bytes"),
        ("llama", ["k_proj", "down_proj", "lm_head"], [], None),
    ],
)
def test_peft_and_the_merged_model_measure_our_validation_loss(tmp_path, family, targets, unfreeze, tokenizer):
    base = make_model(tmp_path / "base", family)
    make_blocks(tmp_path / "train.jsonl", 4 * LENGTH)
    blocks = make_blocks(tmp_path / "blocks.jsonl", 3 * LENGTH)
    config = write_config(
        tmp_path,
        model={"tokenizer": tokenizer},
        data={"validation": str(tmp_path / "blocks.jsonl")},
        train={"steps": 4, "batch_size": 2, "unfreeze": unfreeze},
        optimizer={"lr": 0.03},
        lora={"rank": 2, "alpha": 3, "dropout": 0.1, "targets": targets},
    )
    train(config)
    (row,) = read_metrics(tmp_path / "run", "eval_loss")
    loss = pytest.approx(row["eval_loss"], rel=1e-5)
    assert not (tmp_path / "run/model").exists()
    assert mean_loss(load_model(base), blocks).item() != pytest.approx(row["eval_loss"], rel=1e-3)
    assert mean_loss(load_adapter(tmp_path / "run/adapter", base, tokenizer and 257), blocks).item() == loss
    assert json.loads(trainer("eval", "--config", config, "--json").stdout)["loss"] == loss

    trainer("export", "--from", tmp_path / "run", "--to", tmp_path / "merged", "--merge")
    assert mean_loss(load_model(tmp_path / "merged"), blocks).item() == loss


def test_an_adapter_that_shrank_the_vocabulary_merges(tmp_path):
    base = make_model(tmp_path / "base", "gptj")
    adapter = make_adapter(tmp_path / "adapter", base, vocabulary=50)
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    expected = load_adapter(adapter, base, 50).merge_and_unload().state_dict()
    (adapter / "adapter_model.safetensors").unlink()
    trainer("export", "--from", adapter, "--to", tmp_path / "merged", "--merge")
    torch.testing.assert_close(load_model(tmp_path / "merged").state_dict(), expected, rtol=0, atol=1e-6)


def test_an_adapter_on_a_new_model_brings_its_base(tmp_path):
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    config = write_config(
        tmp_path,
        model={"path": None, "family": "llama", "layers": 1, "hidden": 16, "heads": 2},
        data={"validation": str(tmp_path / "train.jsonl")},
        train={"steps": 3},
        optimizer={"lr": 0.05},
        lora={"rank": 2},
    )
    assert "base with random weights" in train(config).stderr
    loss = pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"], rel=1e-5)
    assert mean_loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter"), blocks).item() == loss
    moved = (tmp_path / "run/adapter").rename(tmp_path / "moved")
    assert json.loads(trainer("eval", "--config", config, "--model", moved, "--json").stdout)["loss"] == loss


# What bitsandbytes 0.51.0 (MIT licence) gave as the codes of quantize_4bit(BLOCK, "nf4").
BLOCK = torch.tensor([math.sin(i * i) * (1 + i % 3) / 8 for i in range(64)])
CODES = "7d195641f54f53f417690b9f482811b55b65b309244eeb134c16dc9ad9c86e04"


def test_gradients_on_a_base_that_bitsandbytes_quantised(tmp_path):
    """Each run of 64 inputs holds BLOCK, turned and scaled in a way of its own."""
    base = make_model(tmp_path / "base", "llama3", hidden_size=128, intermediate_size=192)
    start = make_adapter(tmp_path / "start", base)
    rounded = torch.tensor([NF4_LEVELS[int(code, 16)] for code in CODES]) * BLOCK.abs().max()
    exact, quantised = load_model(base, torch.float32), [load_model(base), load_model(base)]
    for name, weight in exact.named_parameters():
        if "_proj" in name:
            order = (torch.arange(64) + torch.randint(64, (weight.numel() // 64, 1))) % 64
            scales = 0.5 ** torch.randint(3, (len(order), 1))
            weight.data = (BLOCK[order] * scales).view_as(weight)
            for model in quantised:
                model.get_parameter(name).data = (rounded[order] * scales).view_as(weight).double()
    exact.save_pretrained(base)
    blocks = take_plain_step(tmp_path, model={"path": str(start)}, lora={"base": "nf4"})
    assert_stepped(load_adapter(start, quantised[0]), load_adapter(tmp_path / "run/adapter", quantised[1]), blocks)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"freeze": ["transformer.wte"]}}, "matches no tensor; the nearest name is transformer.wte.weight"),
        ({"train": {"freeze": ["*.0.*"], "unfreeze": ["*.7.*"]}}, 'train.unfreeze has "*.7.*", which matches no'),
        ({"train": {"freeze": ["*"]}}, "train.freeze freezes every tensor"),
        ({"lora": {"targets": ["query"]}}, 'has "query", which names no linear module; use all-linear, q_proj, k_proj'),
        ({"model": {"path": "adapter"}, "lora": {"rank": 4}}, "lora.rank differs from that of the adapter"),
        ({"model": {"path": "adapter", "init": "random"}}, "model.init is random, but adapter is an adapter"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(tmp_path, sections, message):
    make_adapter(tmp_path / "adapter", make_model(tmp_path / "base", "gptj"))
    error = trainer("prepare", "--config", write_config(tmp_path, **sections), status=2, cwd=tmp_path).stderr
    assert message in error
    assert "config.yaml:" in error


def test_an_adapter_that_cannot_be_used_says_why(tmp_path):
    base = make_model(tmp_path / "base", "llama3")

    def refusal(adapter):
        return trainer("export", "--from", adapter, "--to", tmp_path / "out", "--merge", status=2).stderr

    assert "use_dora" in refusal(make_adapter(tmp_path / "dora", base, use_dora=True))
    assert "lora_embedding_A" in refusal(
        make_adapter(tmp_path / "table", base, target_modules=["embed_tokens", "q_proj"])
    )
    adapter = make_adapter(tmp_path / "adapter", base)
    tensors = load_file(adapter / "adapter_model.safetensors")
    lost, _ = tensors.popitem()
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert f"lacks tensor {lost}" in refusal(adapter)
    base.rename(tmp_path / "elsewhere")
    assert "base_model_name_or_path" in refusal(adapter)
    assert not (tmp_path / "out").exists()


def test_frozen_tensors_take_no_gradient_and_no_moments(tmp_path):
    """The MLPs hold nearly all of the weights. Frozen, each saves 12 bytes."""
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    layers, hidden, mlp = 16, 256, 2048
    weights = layers * 2 * hidden * mlp
    model = {"path": None, "family": "gptj", "layers": layers, "hidden": hidden, "heads": 4, "mlp": mlp}

    def peak(name, freeze):
        run = {"steps": 2, "batch_size": 1, "freeze": freeze}
        train(
            write_config(
                tmp_path,
                output=str(tmp_path / name),
                device="cpu",
                model=model,
                train=run,
                checkpoint={"every": "never"},
            )
        )
        return read_metrics(tmp_path / name)[-1]["peak_memory_bytes"]

    assert peak("all", []) - peak("frozen", ["*.mlp.*.weight"]) == pytest.approx(12 * weights, rel=0.05)
