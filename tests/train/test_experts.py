"""Mixtures of experts against Transformers and PEFT, in float64."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.adapters import NF4_LEVELS, load_adapter, make_adapter
from support.experiments import (
    LENGTH,
    MIXTURES,
    evaluate,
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
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def take_plain_step(folder, ranks=1, **sections):
    """One SGD step, from which the gradients can be read. Returns its blocks."""
    blocks = make_blocks(folder / "train.jsonl", 3 * LENGTH + 5)
    sections["train"] = {"steps": 1, "batch_size": len(blocks), "clip_norm": 0} | sections.get("train", {})
    train(write_config(folder, optimizer={"name": "sgd", "lr": RATE}, **sections), ranks=ranks)
    return blocks


def assert_stepped(before, after, loss):
    loss.backward()
    after = dict(after.named_parameters())
    for name, p in before.named_parameters():
        gradient = torch.zeros_like(p) if p.grad is None else p.grad
        assert ((p - after[name]) / RATE - gradient).abs().max() < 1e-4 * gradient.abs().max().clamp(min=1e-3), name


def names_in(folder):
    return {name for file in folder.glob("*.safetensors") for name in load_file(file)}


@pytest.mark.parametrize("family", MIXTURES)
def test_gradients_match_autograd_and_the_export_has_the_hubs_tensors(tmp_path, family):
    before = load_model(make_model(tmp_path / "base", family))
    blocks = take_plain_step(tmp_path, train={"micro_batch_size": 3})
    assert_stepped(before, load_model(tmp_path / "run/model"), mean_loss(before, blocks))
    assert names_in(tmp_path / "run/model") == names_in(tmp_path / "base")
    assert any(".experts.3." in name for name in names_in(tmp_path / "base"))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_stacked_tensors_load_as_the_same_model(tmp_path, family):
    before = load_model(make_model(tmp_path / "base", family))
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    config = write_config(tmp_path, data={"validation": str(tmp_path / "train.jsonl")}, lora={}, train={"steps": 1})
    train(config)
    before.float().save_pretrained(tmp_path / "base", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in names_in(tmp_path / "base"))
    loss = evaluate(config, "--model", tmp_path / "base")["loss"]
    assert loss == pytest.approx(mean_loss(before, blocks).item(), rel=1e-5)
    assert evaluate(config)["loss"] < loss  # The adapter knows its base.


@pytest.mark.parametrize(
    ("micro_batch_size", "ranks", "parallel"), [(4, 1, {}), (1, 1, {}), (1, 2, {"expert": 2}), (4, 2, {"tensor": 2})]
)
def test_the_auxiliary_loss_is_that_of_the_whole_step(tmp_path, micro_batch_size, ranks, parallel):
    options = dict(output_router_logits=True, router_aux_loss_coef=0.7, num_hidden_layers=3)
    before = load_model(make_model(tmp_path / "base", "qwen2_moe", **options))
    blocks = take_plain_step(tmp_path, ranks, train={"micro_batch_size": micro_batch_size}, parallel=parallel)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, blocks)), batch_first=True)
    output = before(ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100))
    assert_stepped(before, load_model(tmp_path / "run/model"), output.loss)

    (row,) = read_metrics(tmp_path / "run")
    assert row["router_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert row["loss"] + 0.7 * row["router_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    chosen = [logits[ids.flatten() > 0].topk(2).indices.flatten() for logits in output.router_logits]
    counts = torch.stack([each.bincount(minlength=5) for each in chosen]).double()
    assert row["busiest_expert"] == pytest.approx((counts.max() / counts.mean()).item())
    assert row["unused_experts"] == pytest.approx((counts == 0).double().mean().item())
    assert '"busiest_expert":[[' in (tmp_path / "run/report.html").read_text()


def test_experts_that_get_no_token_stay_as_they_are(tmp_path):
    """Every token picks the first rank's experts: only one channel of its input is large, and the routers read that."""
    before = load_model(make_model(tmp_path / "base", "olmoe"))
    with torch.no_grad():
        before.model.embed_tokens.weight[:, 0] = 30
        for block in before.model.layers:
            block.mlp.gate.weight[:, 0] = torch.tensor([1.0, 0.9, 0.8, -1, -1, -1, -1, -1])
    before.float().save_pretrained(tmp_path / "base")
    blocks = take_plain_step(tmp_path, 2, parallel={"expert": 2})
    before, after = load_model(tmp_path / "base"), load_model(tmp_path / "run/model")
    assert_stepped(before, after, mean_loss(before, blocks))
    assert torch.equal(*(model.model.layers[1].mlp.experts.down_proj[3:] for model in (before, after)))
    assert read_metrics(tmp_path / "run")[0]["unused_experts"] == 5 / 8


def test_a_checkpoint_resumes_under_another_degree(tmp_path):
    make_model(tmp_path / "base", "qwen3_moe")
    make_blocks(tmp_path / "train.jsonl", 12 * LENGTH)
    config = write_config(
        tmp_path,
        model={"router_loss": 0.1},
        train={"steps": 3, "batch_size": 4},
        optimizer={"lr": 0.01, "eps": 1e-4, "schedule": "constant"},
        checkpoint={"every": 1},
    )
    train(config, "--set", f"output={tmp_path / 'whole'}")
    train(config, "--set", "train.steps=2", "--set", "parallel.expert=2", ranks=2)
    train(config, "--set", "parallel.expert=3", ranks=3)
    whole, resumed = (load_model(tmp_path / name / "model").state_dict() for name in ("whole", "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "modules", "stacked", "ranks"),
    [
        ("mixtral", ["q_proj"], STACKED, 2),
        ("qwen2_moe", ["v_proj", "shared_expert.up_proj", "mlp.down_proj"], STACKED[:1], 1),
        ("olmoe", [], STACKED[1:], 1),
    ],
)
def test_an_adapter_from_peft_trains_on_merges_and_goes_back(tmp_path, family, modules, stacked, ranks):
    base = make_model(tmp_path / "base", family)
    adapter = make_adapter(tmp_path / "adapter", base, target_modules=modules, target_parameters=stacked)
    before = load_adapter(adapter, base)
    blocks = take_plain_step(tmp_path, ranks, model={"path": str(adapter)}, parallel={"expert": ranks})
    release = "0.18" if peft.__version__.startswith("0.18") else "0.19"
    trainer("export", "--from", tmp_path / "run", "--to", tmp_path / "trained", "--peft", release)
    after = load_adapter(tmp_path / "trained", base)
    assert_stepped(before, after, mean_loss(before, blocks))

    trainer("export", "--from", tmp_path / "run", "--to", tmp_path / "merged", "--merge")
    expected = after.merge_and_unload().state_dict()
    torch.testing.assert_close(load_model(tmp_path / "merged").state_dict(), expected, rtol=1e-4, atol=1e-2)


def test_qlora_trains_on_the_rounded_experts(tmp_path):
    sizes = dict(hidden_size=64, moe_intermediate_size=64, intermediate_size=64, head_dim=16)
    model = load_model(make_model(tmp_path / "base", "qwen3_moe", **sizes))
    levels = torch.tensor(NF4_LEVELS)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            runs = parameter.data.float().reshape(-1, 64)
            scales = runs.abs().amax(1, keepdim=True)
            codes = ((runs / scales)[..., None] - levels).abs().argmin(-1)
            parameter.data.copy_((levels[codes] * scales).view(parameter.shape))
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    data = {"validation": str(tmp_path / "train.jsonl")}
    lora = {"rank": 2, "base": "nf4"}
    train(write_config(tmp_path, data=data, lora=lora, train={"steps": 2, "batch_size": 2}, optimizer={"lr": 0.01}))
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(mean_loss(model, blocks).item(), rel=1e-5)

    trainer("export", "--from", tmp_path / "run", "--to", tmp_path / "merged", "--merge")
    merged = load_model(tmp_path / "merged")
    trained = read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"]
    assert mean_loss(merged, blocks).item() == pytest.approx(trained, rel=1e-5)

    # The shapes and the order of PEFT 0.19 and later.
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["target_parameters"] == STACKED[::-1]
    factors = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    a, b = (factors[f"base_model.model.model.layers.1.mlp.experts.base_layer.lora_{f}.weight"] for f in "AB")
    change = torch.einsum("ore,eri->eoi", b.view(128, 2, 6), a.view(6, 2, 64))
    stacks = [each.model.layers[1].mlp.experts.gate_up_proj for each in (merged, model)]
    scale = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["lora_alpha"] / 2
    assert change.abs().max() > 1e-4
    torch.testing.assert_close(stacks[0] - stacks[1], scale * change.double(), rtol=0, atol=1e-6)


def test_a_new_model_loads_in_transformers_and_generates_as_it_does(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "the cat sat on the mat. " * 40}) + "\n")
    shape = dict(family="qwen2_moe", layers=2, hidden=32, heads=2, experts=6, active_experts=2, tokenizer="bytes")
    run = dict(train={"steps": 30}, optimizer={"lr": 0.01}, parallel={"expert": 2}, report={"prompts": ["the c"]})
    data = {"validation": str(tmp_path / "train.jsonl")}
    train(write_config(tmp_path, model={"path": None} | shape, data=data, **run), ranks=2)
    folder = tmp_path / "run/model"
    found = json.loads(trainer("generate", "--model", folder, "--prompt", "the c", "--max-tokens", 12, "--json").stdout)
    ids = transformers.AutoTokenizer.from_pretrained(folder)("the c", return_tensors="pt").input_ids
    assert found["tokens"] == load_model(folder).generate(ids, max_new_tokens=12)[0, ids.shape[1] :].tolist()
    sample = json.loads((tmp_path / "run/report/samples.jsonl").read_text().splitlines()[-1])
    assert sample["completion"].encode().startswith(bytes(found["tokens"][:8]))


def test_what_cannot_be_done_is_refused(tmp_path):
    base = make_model(tmp_path / "base", "mixtral")
    make_blocks(tmp_path / "train.jsonl", 64 * LENGTH)
    config = write_config(tmp_path)
    dense = "model={path: null, family: llama, layers: 1, hidden: 32, heads: 2, vocabulary: 64}"
    for settings, ranks, words in [
        (["privacy={epsilon: 8}"], 1, "mixture of experts"),
        (["train.precision=fp8"], 1, "mixture of experts"),
        (["parallel.expert=3"], 4, "does not divide"),
        (["parallel.expert=8"], 8, "4 experts"),
        (["lora={dropout: 0.1}"], 1, "lora.dropout"),
        (["lora={targets: [w1, w2]}"], 1, "name both"),
        (["lora={}", "train.unfreeze=['*.experts.down_proj']"], 1, "train.unfreeze"),
        ([dense, "parallel.expert=2"], 2, "no experts"),
        ([dense, "model.router_loss=0.1"], 1, "no experts"),
        ([dense, "model.experts=4"], 1, "no experts"),
    ]:
        flags = [f"--set={setting}" for setting in settings]
        assert words in trainer("plan", "--config", config, "--ranks", ranks, *flags, status=2).stderr, settings

    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    assert "experts.2.w3.weight" in train(config, status=2).stderr
    described = json.loads((base / "config.json").read_text())
    for key, value in [("router_jitter_noise", 0.1), ("num_experts_per_tok", 5), ("num_local_experts", 10**6)]:
        (base / "config.json").write_text(json.dumps(described | {key: value}))
        assert key in train(config, status=2).stderr
