"""train.precision: fp8, against the recipe written again in PyTorch, and through the commands."""

import json

import pytest
import torch
from support.experiments import LENGTH, load_model, make_blocks, make_model, read_metrics, train, write_config
from support.programs import ON_GPU, trainer
from support.reruns import ONE_STEP, assert_same_run, settings, tiny_config, unbroken, weights
from torch.nn import functional

HEADS, KV_HEADS, SIZE = 4, 2, 16
FP8 = {"precision": "fp8"}


def in_bf16(x):
    return x.bfloat16().float()


def in_fp8(x):
    scale = 2 ** torch.floor(torch.log2(448 / x.abs().max()))
    return (x * scale).to(torch.float8_e4m3fn).float() / scale


class Stored(torch.autograd.Function):
    """A tensor that the trainer holds in bf16, like its gradient."""

    @staticmethod
    def forward(_, x):
        return in_bf16(x)

    @staticmethod
    def backward(_, gradient):
        return in_bf16(gradient)


class Gemm(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, cast):
        context.operands = cast(x), cast(weight), cast
        return cast(x) @ cast(weight).T

    @staticmethod
    def backward(context, gradient):
        x, weight, cast = context.operands
        return cast(gradient) @ weight, cast(gradient).T @ x, None


class Attention(torch.autograd.Function):
    """As in flash attention, the backward pass reads the stored result."""

    @staticmethod
    def forward(context, q, k, v, hidden):
        p = (q @ k.mT / SIZE**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
        context.operands = q, k, v, p
        return p @ v

    @staticmethod
    def backward(context, gradient):
        q, k, v, p = context.operands
        d_scores = p * (gradient @ v.mT - (gradient * in_bf16(p @ v)).sum(-1, keepdim=True)) / SIZE**0.5
        return d_scores @ k, d_scores.mT @ q, p.mT @ gradient, None


def emulated_gradients(model, blocks, cast):
    """Those of a Llama on one micro-batch, with `cast` applied to the operands of the blocks' GEMMs."""
    stored = Stored.apply
    ids = torch.tensor([token for block in blocks for token in block])
    positions = torch.cat([torch.arange(len(block)) for block in blocks])
    distances = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    hidden = (distances < 0) | (distances > positions[:, None])
    cos, sin = (table[0, :, : SIZE // 2] for table in model.model.rotary_emb(torch.zeros(1), positions[None]))

    def project(x, *modules):
        return Gemm.apply(stored(x), torch.cat([module.weight for module in modules]), cast)

    def rotated(x):
        a, b = x.chunk(2, -1)
        return stored(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))

    h = stored(model.model.embed_tokens(ids))
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = stored(project(layer.input_layernorm(h), attention.q_proj, attention.k_proj, attention.v_proj))
        q, k, v = qkv.unflatten(1, (-1, SIZE)).transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (rotated(k), v))
        h = stored(h + project(Attention.apply(rotated(q), k, v, hidden).transpose(0, 1).flatten(1), attention.o_proj))
        gate, up = stored(project(layer.post_attention_layernorm(h), mlp.gate_proj, mlp.up_proj)).chunk(2, 1)
        h = stored(h + project(functional.silu(gate) * up, mlp.down_proj))
    logits = model.lm_head(stored(model.model.norm(h)))
    logits.register_hook(in_bf16)
    loss = functional.cross_entropy(logits[:-1], ids[1:].masked_fill(positions[1:] == 0, -100))
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(loss, model.parameters()), strict=True))


def make_llama(folder):
    shape = dict(hidden_size=HEADS * SIZE, intermediate_size=96, sliding_window=None)
    return load_model(make_model(folder / "base", "mistral", dtype=torch.bfloat16, **shape), torch.float32)


def test_gradients_follow_the_recipe(tmp_path):
    """The number of tokens is no multiple of 16. A GPU's attention rounds otherwise, which flips some fp8 codes."""
    model = make_llama(tmp_path)
    blocks = make_blocks(tmp_path / "train.jsonl", 3 * LENGTH + 5)
    rate = 2.0**16
    run = FP8 | {"steps": 1, "batch_size": 4, "micro_batch_size": 4, "clip_norm": 0}
    train(write_config(tmp_path, train=run, optimizer={"name": "sgd", "lr": rate}))
    after = weights(tmp_path / "run")
    found = {name: (before.detach() - after[name]) / rate for name, before in model.named_parameters()}

    def errors(cast):
        expected = emulated_gradients(model, blocks, cast)
        return [float((found[name] - expected[name]).norm() / expected[name].norm()) for name in found]

    assert max(errors(in_fp8)) < (0.3 if ON_GPU else 0.01)
    assert min(errors(in_bf16)) > 0.03


def test_an_overflow_is_not_saturated_away(tmp_path):
    """The infinity reaches the loss only through an fp8 GEMM."""
    model = make_llama(tmp_path)
    with torch.no_grad():
        model.model.layers[1].mlp.gate_proj.weight[0] *= 1e21
        model.model.layers[1].mlp.up_proj.weight[0] *= 1e21
        model.model.layers[1].mlp.down_proj.weight[:, 0] = 1e-3
    model.save_pretrained(tmp_path / "base")
    make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    error = train(write_config(tmp_path, train=FP8), status=1).stderr
    assert "step 1 has loss" in error
    assert "nan" in error


@pytest.mark.skipif(ON_GPU, reason="flash attention's backward pass adds in no fixed order")
@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_a_run_resumes_exactly_and_is_evaluated_as_exported(tmp_path, state):
    data = {"validation": str(tmp_path / "validation.jsonl")}
    config = tiny_config(tmp_path, data=data, train=FP8, optimizer={"state": state})
    expected = unbroken(config)
    train(config, *ONE_STEP, status=75)
    train(config)
    assert_same_run(tmp_path / "run", expected)
    assert {tensor.dtype for tensor in weights(expected).values()} == {torch.bfloat16}
    flags = ("--model", expected / "model", *settings("train.precision=bf16"))
    evaluation = json.loads(trainer("eval", "--json", "--config", config, *flags).stdout)
    assert evaluation["loss"] == pytest.approx(read_metrics(expected, "eval_loss")[-1]["eval_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("device", "changes", "message"),
    [
        ("h100", ["model.hidden=24"], "the hidden size is 24; use bf16"),
        ("h100", ["parallel.tensor=2"], "parallel.tensor is 2, which cuts keys of width 16"),
        ("a100-80gb", [], "needs compute capability 8.9"),
    ],
)
def test_what_cannot_run_in_fp8_is_refused(tmp_path, device, changes, message):
    flags = ("--config", tiny_config(tmp_path, train=FP8), "--device", device, "--ranks", 2, *settings(*changes))
    assert message in trainer("plan", *flags, status=2).stderr
