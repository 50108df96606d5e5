"""What is exported, evaluated or continued is what was trained."""

import json
import os
import shutil
import signal

import peft
import pytest
import torch
import transformers
from hub.mock_hub import MockHub
from safetensors.torch import load_file, save_file
from support.adapters import load_adapter, make_adapter, round_to_nf4
from support.experiments import (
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
from support.programs import trainer
from support.reruns import ONE_STEP, checkpoints, running, settings, tiny_config, weights

LORA = {"rank": 2}


def validated_config(folder, **sections):
    """Three steps on folder/base. Returns the config, and the blocks that it validates on."""
    make_blocks(folder / "train.jsonl", 4 * LENGTH)
    blocks = make_blocks(folder / "validation.jsonl", 2 * LENGTH, seed=1)
    defaults = {"data": {"validation": str(folder / "validation.jsonl")}, "train": {"steps": 3}}
    defaults |= {"optimizer": {"lr": 0.01}}
    merged = {name: part | sections.get(name, {}) for name, part in defaults.items()}
    return write_config(folder, **sections | merged), blocks


def last_validation(output):
    return pytest.approx(read_metrics(output, "eval_loss")[-1]["eval_loss"], rel=1e-5)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, **changes):
    save_file(load_file(path) | changes, path, {"format": "pt"})


def spoil(path):
    """Changes the last value of a safetensors file in place."""
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


def export(source, to, *flags, **options):
    return trainer("export", "--from", source, "--to", to, *flags, **options)


@pytest.mark.parametrize("rerun", [settings("train.steps=9"), ["--restart", *settings("train.seed=1")]])
def test_an_adapter_refuses_a_base_that_its_run_has_replaced(tmp_path, rerun):
    (tmp_path / "one").mkdir()
    first = tiny_config(tmp_path / "one")
    train(first)
    config, _ = validated_config(tmp_path, model={"path": f"{tmp_path}/one/run/model"}, lora=LORA)
    train(config)
    train(first, *rerun)
    adapter = tmp_path / "run/adapter"
    onward = ("--config", config, *settings(f"model.path={adapter}", f"output={tmp_path}/onward"))
    for command in [
        ("eval", "--config", config),
        ("export", "--from", adapter, "--to", tmp_path / "merged", "--merge"),
        ("generate", "--model", adapter, "--prompt", "\x01", "--tokenizer", "bytes"),
        ("prepare", *onward),
        ("train", *onward),
    ]:
        assert "was trained on another base" in trainer(*command, status=2).stderr

    (kept,) = [*tmp_path.glob("one/run/model-step-7"), *tmp_path.glob("one/run.old-1/model")]
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(kept))
    assert evaluate(config)["loss"] == last_validation(tmp_path / "run")


def test_a_base_is_known_by_what_it_computes_not_by_its_files(tmp_path):
    base = make_model(tmp_path / "base", "neox", torch.bfloat16)
    config, _ = validated_config(tmp_path, lora=LORA)
    train(config, ranks=2)
    model = load_model(base, torch.float32)
    shutil.rmtree(base)
    model.save_pretrained(base, max_shard_size="20KB")
    edit_json(base / "config.json", use_cache=False, transformers_version="9")
    for subject in ("adapter", "checkpoints/step-3"):
        assert evaluate(config, "--model", tmp_path / "run" / subject)["loss"] == last_validation(tmp_path / "run")
    edit_json(base / "config.json", layer_norm_eps=0.1)
    for subject in ("adapter", "checkpoints/step-3"):
        assert "config.json" in export(tmp_path / "run" / subject, tmp_path / "out", status=2).stderr


def test_a_checkpoint_of_a_whole_model_refuses_another_config_or_tokenizer(tmp_path):
    base = make_model(tmp_path / "base", "llama3", vocab_size=257)
    config, _ = validated_config(tmp_path, model={"tokenizer": "bytes"})
    train(config, *settings(f"output={tmp_path}/first"))
    shutil.copy(tmp_path / "first/model/tokenizer.json", base)
    train(config, *settings("model.tokenizer=null"))
    checkpoint, original = tmp_path / "run/checkpoints/step-3", (base / "config.json").read_text()
    edit_json(base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    assert "needs the config.json of" in export(checkpoint, tmp_path / "out", status=2).stderr
    (base / "config.json").write_text(original)

    tokenizer = json.loads((base / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "needs the tokenizer of" in export(checkpoint, tmp_path / "out", status=2).stderr


def test_a_checkpoint_finds_its_base_from_another_folder(tmp_path):
    make_model(tmp_path / "base", "gptj")
    config, blocks = validated_config(tmp_path, model={"path": "base"}, lora=LORA)
    train(config, cwd=tmp_path)
    export("checkpoints/step-3", "merged", "--merge", cwd=tmp_path / "run")
    assert mean_loss(load_model(tmp_path / "run/merged"), blocks).item() == last_validation(tmp_path / "run")


def test_a_run_refuses_to_resume_from_an_adapter_that_has_changed(tmp_path):
    start = make_adapter(tmp_path / "start", make_model(tmp_path / "base", "gptj"), vocabulary=70)
    config, _ = validated_config(tmp_path, model={"path": str(start)})
    train(config, *ONE_STEP, status=75)
    edit_tensors(start / "adapter_model.safetensors", **{"base_model.model.lm_head.weight": torch.zeros(70, 24)})
    assert "the model's adapter has changed" in train(config, status=2).stderr


@pytest.mark.parametrize("change", ["overwritten", "replaced", "touched"])
def test_a_base_that_changes_during_a_run_never_reaches_the_export(tmp_path, change):
    path = make_model(tmp_path / "base", "gptj") / "model.safetensors"
    original, output = path.read_bytes(), tmp_path / "run"
    frozen = {"steps": 2000, "batch_size": 1, "freeze": ["*"], "unfreeze": ["*.ln_f.*"]}
    config, blocks = validated_config(tmp_path, train=frozen, checkpoint={"every": "never"})
    other = (make_model(tmp_path / "other", "gptj", initializer_range=0.5) / path.name).read_bytes()
    with running(config) as process:
        process.send_signal(signal.SIGSTOP)
        if change == "replaced":
            shutil.rmtree(tmp_path / "base")
        else:
            path.write_bytes(other if change == "overwritten" else original)
        process.send_signal(signal.SIGCONT)
        status = process.wait(120)
    if change == "overwritten":
        assert status == 1 and "were overwritten" in (tmp_path / "log").read_text()
        assert checkpoints(output) == ["step-2000"] and not (output / "model").exists()
        path.write_bytes(original)
        train(config)
    assert mean_loss(load_model(output / "model"), blocks).item() == last_validation(output)


@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama3", dict(hidden_size=64, intermediate_size=128)), ("gpt2", dict(n_embd=64, n_inner=128))],
)
def test_every_command_takes_the_nf4_base_that_an_adapter_was_trained_on(tmp_path, family, shape):
    base = make_model(tmp_path / "base", family, vocab_size=257, **shape)
    config, blocks = validated_config(tmp_path, lora=LORA | {"base": "nf4"})
    train(config)
    adapter, validated = tmp_path / "run/adapter", last_validation(tmp_path / "run")
    assert mean_loss(load_adapter(adapter, round_to_nf4(load_model(base))), blocks).item() == validated
    plain = mean_loss(load_adapter(adapter, base), blocks).item()
    assert plain != validated
    assert "load_in_4bit" in (adapter / "README.md").read_text()

    for source in (adapter, tmp_path / "run/checkpoints/step-3"):
        for flags, loss in [([], validated), (["--lora-base", "native"], pytest.approx(plain, rel=1e-5))]:
            export(source, tmp_path / "merged", "--merge", *flags)
            assert mean_loss(load_model(tmp_path / "merged"), blocks).item() == loss
            assert ("validation loss" in (tmp_path / "merged/README.md").read_text()) == (not flags)
            if source == adapter:
                generate = ("generate", "--prompt", "abc", "--tokenizer", "bytes", "--json", "--model")
                assert trainer(*generate, adapter, *flags).stdout == trainer(*generate, tmp_path / "merged").stdout
            shutil.rmtree(tmp_path / "merged")

    assert evaluate(config, *settings("lora=null"))["loss"] == validated
    assert evaluate(config, *settings("lora.base=native"))["loss"] == pytest.approx(plain, rel=1e-5)
    train(config, *settings("lora=null", f"model.path={adapter}", f"output={tmp_path}/onward", "optimizer.lr=0"))
    assert read_metrics(tmp_path / "onward", "eval_loss")[-1]["eval_loss"] == validated


@pytest.mark.parametrize("lora", [None, LORA])
def test_a_head_that_differs_from_its_tied_embedding_is_kept(tmp_path, lora):
    base = make_model(tmp_path / "base", "llama")
    embedding = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    config, blocks = validated_config(tmp_path, lora=lora)
    edit_tensors(base / "model.safetensors", **{"lm_head.weight": embedding.clone()})
    assert "untied" not in trainer("prepare", "--config", config).stderr

    edit_tensors(base / "model.safetensors", **{"lm_head.weight": embedding.flip(0)})
    assert evaluate(config)["loss"] == pytest.approx(mean_loss(load_model(base), blocks).item(), rel=1e-5)
    assert "untied" in train(config, *ONE_STEP, status=75).stderr
    train(config)
    export(tmp_path / "run/checkpoints/step-3", tmp_path / "out", *["--merge"] * bool(lora))
    result = load_adapter(tmp_path / "run/adapter", base) if lora else load_model(tmp_path / "run/model")
    for model in (result, load_model(tmp_path / "out")):
        assert mean_loss(model, blocks).item() == last_validation(tmp_path / "run")


def chat_config(folder, **sections):
    """Teaches a model whose config.json ends at 0 to say "ok", with bytes and ChatML's two tokens."""
    make_blocks(folder / "train.jsonl", LENGTH)
    make_model(folder / "base", "llama3", vocab_size=259, max_position_embeddings=64)
    train(write_config(folder, model={"tokenizer": "bytes"}, output=str(folder / "bytes"), train={"steps": 1}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "bytes/model")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(folder / "tokenizer")
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
    (folder / "train.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    data = {"chat": "chatml", "append_eos": True, "sequence_length": 40}
    sections |= dict(model={"tokenizer": str(folder / "tokenizer")}, data=data, optimizer={"lr": 0.03})
    return write_config(folder, train={"steps": 60}, **sections), tokenizer


@pytest.mark.parametrize("lora", [None, {"rank": 8, "targets": ["all-linear", "lm_head"]}])
def test_transformers_stops_where_training_taught_it_to(tmp_path, lora):
    config, tokenizer = chat_config(tmp_path, lora=lora)
    train(config)
    prompt = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    ids = torch.tensor([tokenizer.encode(prompt)])
    for index, source in enumerate([tmp_path / "run", tmp_path / "run/checkpoints/step-60"]):
        assert trainer("generate", "--model", source, "--prompt", prompt).stdout == prompt + "ok\n"
        export(source, tmp_path / f"out-{index}", *["--merge"] * bool(lora))
    for folder in [tmp_path / "out-0", tmp_path / "out-1", *tmp_path.glob("run/model")]:
        model = load_model(folder)
        assert model.config.eos_token_id == model.generation_config.eos_token_id == [258, 256]
        assert tokenizer.decode(model.generate(ids, max_new_tokens=9)[0]) == prompt + "ok<|im_end|>"
    if lora:
        assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/adapter").eos_token_id == [258, 256]
        assert "eos_token_id=[258, 256]" in (tmp_path / "run/adapter/README.md").read_text()


def test_an_export_has_the_chat_template_that_it_was_trained_with(tmp_path):
    config, tokenizer = chat_config(tmp_path)
    messages = [{"role": role, "content": " a "} for role in ("user", "assistant", "user")]

    def prompt(own, *changes):
        tokenizer.chat_template = own
        tokenizer.save_pretrained(tmp_path / "tokenizer", save_jinja_files=False)
        train(config, "--restart", *settings("train.steps=1", *changes))
        exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
        return exported.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    chatml = "".join(f"<|im_start|>{message['role']}\n a <|im_end|>\n" for message in messages)
    assert prompt(None) == prompt("Its own <|im_end|>") == chatml + "<|im_start|>assistant\n"
    roles = {"chat": None, "user_template": "'{{{{ 1 }}}}\\ {content}\n", "assistant_template": "\nA:{content}"}
    assert prompt("<|im_end|>", f"data={json.dumps(roles)}") == "'{{ 1 }}\\  a \n\nA: a '{{ 1 }}\\  a \n\nA:"


def test_a_new_model_exports_the_tokenizer_that_its_text_was_read_with(tmp_path):
    config = tiny_config(tmp_path, model={"vocabulary": 300}, data={"append_eos": True})
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "some text " * 9}))
    train(config)
    export(tmp_path / "run/checkpoints/step-7", tmp_path / "out")
    for folder in (tmp_path / "run/model", tmp_path / "out"):
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == 256
        assert load_model(folder).generation_config.eos_token_id == 256


def test_eval_takes_the_newest_checkpoint_of_a_run_without_a_result(tmp_path):
    make_model(tmp_path / "base", "gptj")
    config, _ = validated_config(tmp_path, train={"eval_every": 1})
    train(config)
    train(config, *settings("train.steps=9"), *ONE_STEP, status=75)
    score = evaluate(config)
    assert (score["model"], score["loss"]) == (f"{tmp_path}/run/checkpoints/step-4", last_validation(tmp_path / "run"))
    for part in (tmp_path / "run").glob("checkpoints/*/part-*"):
        spoil(part)
    assert "no whole checkpoint" in trainer("eval", "--config", config, status=2).stderr


def test_eval_refuses_a_fraction_that_the_run_did_not_hold_out(tmp_path):
    config = tiny_config(tmp_path, data={"validation": 0.3})
    make_blocks(tmp_path / "train.jsonl", 20 * LENGTH)
    train(config)
    export(tmp_path / "run", tmp_path / "out")
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "copy.jsonl")
    for subject in ([], ["--model", tmp_path / "run/checkpoints/step-7"], ["--model", tmp_path / "out"]):
        assert evaluate(config, *subject, *settings("train.batch_size=3"))["loss"] == last_validation(tmp_path / "run")
        for change in ("train.seed=1", "data.sequence_length=8", "data.validation=0.5"):
            log = trainer("eval", "--config", config, *subject, *settings(change), status=2).stderr
            assert "not the part that its run held out" in log and change.split("=")[0] + " was" in log
    trainer("eval", "--config", config, *settings(f"data.train={tmp_path}/copy.jsonl", "train.seed=1"), status=2)
    make_blocks(tmp_path / "copy.jsonl", 20 * LENGTH, seed=5)
    evaluate(config, *settings(f"data.train={tmp_path}/copy.jsonl", "train.seed=1"))

    stage = settings("model=null", f"model.path={tmp_path}/run/model")
    assert "flatter" not in train(config, *stage, *settings(f"output={tmp_path}/same")).stderr
    assert "flatter" in train(config, *stage, *settings(f"output={tmp_path}/other", "train.seed=1")).stderr


def test_settings_that_contradict_an_adapter_are_refused_even_at_their_defaults(tmp_path):
    base = make_model(tmp_path / "base", "gptj")
    adapter = make_adapter(tmp_path / "adapter", base, r=8, target_modules=["q_proj"])
    config, _ = validated_config(tmp_path, model={"path": str(adapter)})
    for setting in ("lora.rank=16", "lora.alpha=32", "lora.targets=all-linear"):
        log = train(config, *settings(setting), status=2).stderr
        assert f"{setting.split('=')[0]} differs from that of the adapter" in log
    make_adapter(adapter, base, r=8)
    train(config, *settings("lora={rank: 8, alpha: 5, targets: all-linear}"))


@pytest.mark.parametrize("family", ["llama", "llama3"])
def test_an_adapter_that_saves_a_grown_embedding_and_head_has_pefts_loss(tmp_path, family):
    base = make_model(tmp_path / "base", family)
    whole = dict(vocabulary=70, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    adapter = make_adapter(tmp_path / "adapter", base, **whole)
    config, blocks = validated_config(tmp_path, model={"path": str(adapter)})
    expected = mean_loss(load_adapter(adapter, base, 70), blocks).item()
    assert evaluate(config)["loss"] == pytest.approx(expected, rel=1e-5)
    train(config)
    assert mean_loss(load_adapter(tmp_path / "run/adapter", base, 70), blocks).item() == last_validation(
        tmp_path / "run"
    )


def test_peft_reads_an_adapter_without_a_warning_and_may_change_it(tmp_path, recwarn):
    make_model(tmp_path / "base", "gptj")
    config, blocks = validated_config(tmp_path, lora=LORA)
    train(config)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert [str(warning.message) for warning in recwarn if "peft" in warning.filename] == []
    model.save_pretrained(tmp_path / "again")
    assert evaluate(config, "--model", tmp_path / "again")["loss"] == last_validation(tmp_path / "run")


def test_a_pytorch_file_with_a_flipped_bit_is_refused(tmp_path):
    base = make_model(tmp_path / "base", "gptj")
    tensors, path = load_file(base / "model.safetensors"), base / "pytorch_model.bin"
    torch.save(tensors, path)
    content = bytearray(path.read_bytes())
    content[content.index(tensors["lm_head.weight"].numpy().tobytes()) + 99] ^= 0x10
    path.write_bytes(content)
    (base / "model.safetensors").unlink()
    assert "fails its checksum" in train(validated_config(tmp_path)[0], ranks=2, status=2).stderr


def test_eval_of_the_configs_own_base_keeps_to_its_revision(tmp_path, monkeypatch):
    hub = MockHub()
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    try:
        models = [make_model(tmp_path / family, family) for family in ("gptj", "gpt2")]
        commits = [hub.publish("owner/base", {p.name: p.read_bytes() for p in model.iterdir()}) for model in models]
        config, blocks = validated_config(tmp_path, model={"path": "owner/base", "revision": commits[0]})
        loss = evaluate(config, "--model", "owner/base")["loss"]
    finally:
        hub.stop()
    assert loss == pytest.approx(mean_loss(load_model(models[0]), blocks).item(), rel=1e-5)


def test_linear_rotary_scaling_extends_the_context(tmp_path):
    rotary = dict(rope_type="linear", rope_theta=100.0, factor=2.0)
    base = make_model(tmp_path / "base", "llama3", rope_parameters=rotary)
    ids = sum(make_blocks(tmp_path / "train.jsonl", 64), [])
    config = write_config(tmp_path, data={"sequence_length": 64}, train={"steps": 1})
    train(config)
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(
        mean_loss(load_model(base), [ids]).item(), rel=1e-5
    )
    assert load_model(tmp_path / "run/model").config.max_position_embeddings == 32
    assert "context is 64" in train(config, "--restart", *settings("data.sequence_length=65"), status=2).stderr


def test_the_pad_tokens_row_is_the_only_gradient_that_transformers_lacks(tmp_path):
    blocks = make_blocks(tmp_path / "train.jsonl", 2 * LENGTH)
    pad = blocks[0][0]
    before = load_model(make_model(tmp_path / "base", "llama3", pad_token_id=pad))
    train(write_config(tmp_path, train={"steps": 1, "clip_norm": 0}, optimizer={"name": "sgd", "lr": 1}))
    mean_loss(before, blocks).backward()
    after = weights(tmp_path / "run")
    differing = {
        (name, row)
        for name, p in before.named_parameters()
        for row in ((p - after[name] - p.grad).abs() > 1e-5).nonzero()[:, 0].tolist()
    }
    assert differing == {("model.embed_tokens.weight", pad)}
