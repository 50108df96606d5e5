"""trainer eval, generate, export and prepare."""

import json
import resource
import subprocess

import pytest
import torch
import transformers
from hub.mock_hub import MockHub
from safetensors.torch import load_file
from support.adapters import load_adapter, make_adapter
from support.experiments import (
    FAMILIES,
    LENGTH,
    evaluate,
    load_model,
    make_blocks,
    make_model,
    mean_loss,
    read_metrics,
    train,
    write_config,
)
from support.programs import BIN, DEVICE, mpirun, trainer

BYTES = dict(vocab_size=257, eos_token_id=256)


def generate(model, prompt, *arguments, **options):
    flags = ("--tokenizer", "bytes", "--device", DEVICE, "--precision", "fp32")
    return trainer("generate", "--model", model, "--prompt", prompt, *flags, *arguments, **options)


def generated(*arguments):
    return json.loads(generate(*arguments, "--json").stdout)


def greedy(model, prompt, count):
    ids = list(prompt.encode())
    while len(ids) < len(prompt) + count and ids[-1] != 256:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def make_rigged_model(folder, logits_after, **changes):
    """A GPT-J whose logits depend on the last token alone: `logits_after` maps it to those that are not very low."""
    model = load_model(make_model(folder, "gptj", **(BYTES | changes)), torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight += (2 / model.config.n_embd) ** 0.5
        model.lm_head.bias -= 50
        for i, (token, logits) in enumerate(logits_after.items()):
            model.transformer.wte.weight[token, 2 * i : 2 * i + 2] = torch.tensor([100, -100])
            for following, logit in logits.items():
                model.lm_head.weight[following, 2 * i] = 50 + logit
    model.save_pretrained(folder)
    return folder


def test_eval_takes_the_base_then_the_result_and_says_which(tmp_path):
    base = make_model(tmp_path / "base", "neox")
    make_blocks(tmp_path / "train.jsonl", 4 * LENGTH)
    blocks = make_blocks(tmp_path / "held_out.jsonl", 10 * LENGTH + 3, seed=1)
    data = {"validation": str(tmp_path / "held_out.jsonl")}
    config = write_config(tmp_path, data=data, train={"steps": 2, "batch_size": 4}, optimizer={"lr": 0.02})
    loss = mean_loss(load_model(base), blocks)
    before = {"model": str(base), "kind": "model", "tokens": 10 * (LENGTH - 1) + 2}
    before |= {"loss": pytest.approx(loss.item(), rel=1e-5), "perplexity": pytest.approx(loss.exp().item(), rel=1e-5)}
    assert evaluate(config) == before
    assert not (tmp_path / "run").exists()

    train(config)
    done = trainer("eval", "--config", config)
    assert f"Evaluating the model {tmp_path}/run/model" in done.stderr
    assert float(done.stdout.split()[1]) == pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"])
    sharded = ("--set", "parallel={sharding: zero3}", "--set", "lora={rank: 2}", "--model", base, "--json")
    assert json.loads(mpirun(3, "trainer", "eval", "--config", config, *sharded).stdout) == before
    assert "data.validation is not set" in trainer("eval", "--config", write_config(tmp_path), status=2).stderr


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_checkpoint_serves_like_the_result(tmp_path, lora):
    make_model(tmp_path / "base", "gpt2", **BYTES)
    make_blocks(tmp_path / "train.jsonl", 4 * LENGTH)
    config = write_config(
        tmp_path,
        data={"validation": str(tmp_path / "train.jsonl")},
        train={"steps": 2, "freeze": ["*.0.attn.*"], "unfreeze": ["*.ln_f.*"]},
        optimizer={"lr": 0.02},
        parallel={"tensor": 2},
        lora=lora,
    )
    train(config, ranks=2)
    checkpoint = tmp_path / "run/checkpoints/step-2"
    result = (tmp_path / "run" / ("adapter" if lora else "model")).rename(tmp_path / "result")
    score = evaluate(
        config, "--model", checkpoint, "--set", "parallel=null", "--set", "lora=null", "--set", "train=null"
    )
    assert score["kind"] == "checkpoint"
    assert score["loss"] == pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"], rel=1e-5)
    assert generated(checkpoint, "abc") == generated(result, "abc")

    assert str(checkpoint) in trainer("export", "--from", tmp_path / "run", "--to", tmp_path / "out").stderr
    assert {f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()} == {
        f.name: f.read_bytes() for f in result.iterdir()
    }
    make_model(tmp_path / "base", "gpt2", initializer_range=0.5, **BYTES)
    assert "has changed since" in trainer("export", "--from", checkpoint, "--to", tmp_path / "x", status=2).stderr


def test_documents_packed_together_have_the_loss_of_each_alone(tmp_path):
    model = load_model(make_model(tmp_path / "base", "gpt2", **BYTES))
    rows = [{"question": "q" * (1 + i % 4) + "?", "answer": "abcdef"[i % 3 : 2 + i % 5] + "."} for i in range(20)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"validation": str(tmp_path / "train.jsonl"), "packing": "documents", "append_eos": True}
    data |= {"prompt": "{question}", "completion": "{answer}", "sequence_length": 32}
    config = write_config(tmp_path, model={"tokenizer": "bytes"}, data=data, train={"steps": 1, "batch_size": 20})
    losses = []
    for row in rows:
        ids, skipped = torch.tensor([*(row["question"] + row["answer"]).encode(), 256]), len(row["question"])
        logits = model(ids[None]).logits[0, skipped - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[skipped:], reduction="none").tolist()
    score = evaluate(config)
    assert (score["tokens"], score["loss"]) == (len(losses), pytest.approx(sum(losses) / len(losses), rel=1e-5))
    train(config)
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(score["loss"], rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_is_that_of_transformers_up_to_the_context(tmp_path, family):
    base = make_model(tmp_path / "base", family, **BYTES)
    assert generated(base, "a prompt")["tokens"] == greedy(load_model(base), "a prompt", 32 - 8)


def test_an_adapter_generates_as_in_peft(tmp_path):
    base = make_model(tmp_path / "base", "gptj", **BYTES)
    adapter = make_adapter(tmp_path / "adapter", base, target_modules=["k_proj", "fc_out", "lm_head"])
    expected = greedy(load_adapter(adapter, base), "xyz", 12)
    assert generated(adapter, "xyz", "--max-tokens", 12)["tokens"] == expected != greedy(load_model(base), "xyz", 12)


def test_draws_follow_temperature_top_p_and_seed(tmp_path):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    row = dict(zip(b"abcd", logits.tolist(), strict=True))
    model = make_rigged_model(tmp_path / "base", dict.fromkeys(b"abcd", row), max_position_embeddings=1001)

    def draw(*flags):
        return generated(model, "a", "--max-tokens", 1000, *flags)["text"]

    for flags, expected in [
        (("--temperature", 0.5), (2 * logits).softmax(0).tolist()),
        (("--top-p", 0.65), [4 / 7, 3 / 7, 0, 0]),
    ]:
        text = draw(*flags)
        assert [text.count(letter) / 1000 for letter in "abcd"] == pytest.approx(expected, abs=0.05)
        assert {letter for letter, share in zip("abcd", expected, strict=True) if share} == set(text)
    assert draw("--top-p", 0.65, "--seed", 0) == text != draw("--top-p", 0.65, "--seed", 1)


def test_text_comes_in_whole_characters_and_ends_at_an_eos(tmp_path):
    chain = [*"a€".encode(), 0xFF, 0xF0, 0x9F, *b"z!", 256]
    model = make_rigged_model(tmp_path / "base", {a: {b: 0} for a, b in zip(chain, chain[1:], strict=False)})
    command = [BIN / "trainer", "generate", "--model", model, "--prompt", "a", "--tokenizer", "bytes"]
    assert subprocess.check_output(command) == "a€\ufffd\ufffdz!\n".encode()
    assert subprocess.check_output([*command, "--max-tokens", "2"]) == "a\ufffd\n".encode()
    assert generate(model, "a", "--stop", "!").stdout.endswith("z\n")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 0xFF]}))
    assert generated(model, "a") == {"prompt_tokens": [97], "tokens": chain[1:5], "text": "€", "ended": True}


def test_generate_refuses_what_it_cannot_do(tmp_path):
    model = make_model(tmp_path / "base", "gptj", **BYTES)
    assert "has 32 tokens, which leaves no room" in generate(model, "a" * 32, status=2).stderr
    assert "--top-p is 0" in generate(model, "a", "--top-p", 0, status=2).stderr
    assert "--temperature is -1" in generate(model, "a", "--temperature=-1", status=2).stderr
    assert "not one token" in generate(model, "a", "--stop", "ab", status=2).stderr
    assert "--tokenizer" in trainer("generate", "--model", model, "--prompt", "a", status=2).stderr


def test_export_converts_and_neither_replaces_nor_leaves_a_part(tmp_path):
    base = make_model(tmp_path / "base", "gptj", dtype=torch.float16)
    out = tmp_path / "exports/out"
    out.parent.mkdir()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    assert "too large" in trainer("export", "--from", base, "--to", out, status=1, preexec_fn=limit_files).stderr
    assert "no LoRA adapter" in trainer("export", "--from", base, "--to", out, "--merge", status=2).stderr
    assert list(out.parent.iterdir()) == []

    out.mkdir()
    trainer("export", "--from", base, "--to", f"{out}/")
    assert "replaces nothing" in trainer("export", "--from", base, "--to", out, "--dtype", "fp32", status=2).stderr
    stored = load_file(base / "model.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), stored, rtol=0, atol=0)
    assert (out / "generation_config.json").read_text() == (base / "generation_config.json").read_text()

    trainer("export", "--from", base, "--to", tmp_path / "bf16", "--dtype", "BF16")
    expected = {name: tensor.bfloat16() for name, tensor in stored.items()}
    converted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")
    torch.testing.assert_close(converted.state_dict(), expected, rtol=0, atol=0)


def test_a_prepared_run_needs_no_network(tmp_path, monkeypatch):
    """The model is an adapter on the hub, whose base and data are there too."""
    base = make_model(tmp_path / "base", "llama")
    adapter = make_adapter(tmp_path / "adapter", base)
    settings = adapter / "adapter_config.json"
    settings.write_text(settings.read_text().replace(str(base), "owner/base"))
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    hub = MockHub()
    commits = [hub.publish(f"owner/{f.name}", {p.name: p.read_bytes() for p in f.iterdir()}) for f in (base, adapter)]
    hub.publish("datasets/owner/data", {"train.jsonl": (tmp_path / "train.jsonl").read_bytes()})
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    config = write_config(tmp_path, model={"path": "owner/adapter"}, data={"train": "hf://datasets/owner/data/*.jsonl"})
    try:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert "trainer prepare" in train(config, status=2).stderr
        monkeypatch.delenv("HF_HUB_OFFLINE")
        assert commits[1] in trainer("prepare", "--config", config, "--set", "device=cuda").stderr
        assert not (tmp_path / "run/config.yaml").exists()
        hub.requests.clear()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert "warning" not in train(config, "--set", "train.steps=1", ranks=2).stderr
        assert hub.requests == []
    finally:
        hub.stop()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(
        mean_loss(load_adapter(adapter, base), blocks).item(), rel=1e-5
    )
    assert commits[1] in (tmp_path / "run/config.yaml").read_text()
    written = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("owner/base", commits[0])
