"""Added tokens, and the rows that train for them under LoRA, against Transformers and PEFT."""

import json

import peft
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
import yaml
from support import tokenizer_zoo as zoo
from support.adapters import load_adapter, make_adapter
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
from support.programs import run, trainer

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "ok"}]
MARKERS = ["<|im_start|>", "<|im_end|>"]


def make_base(folder, family, special=(), **changes):
    """A model whose tokens are the bytes, an EOS with the id 256, and `special`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *special])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    shape = dict(vocab_size=257 + len(special), bos_token_id=256, eos_token_id=256, max_position_embeddings=64)
    return make_model(folder, family, **shape | changes)


def chat_config(folder, **sections):
    (folder / "train.jsonl").write_text(4 * (json.dumps({"messages": CHAT}) + "\n"))
    data = {"chat": "chatml", "sequence_length": 32, "append_eos": True, "validation": str(folder / "train.jsonl")}
    sections = {"train": {"steps": 40, "batch_size": 1}, "optimizer": {"lr": 0.03}} | sections
    return write_config(folder, data=data, **sections)


def answer(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    settings = transformers.GenerationConfig.from_pretrained(folder)
    ids = model.generate(**prompt, generation_config=settings, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_a_model_gains_the_markers_and_stops_at_them(tmp_path):
    (make_base(tmp_path / "base", "neox") / "generation_config.json").unlink()
    train(chat_config(tmp_path, model={"add_tokens": ["<tool>"]}))
    result = tmp_path / "run/model"
    assert transformers.AutoTokenizer.from_pretrained(result).encode("<tool>" + "".join(MARKERS)) == [257, 258, 259]
    assert answer(load_model(result), result) == "ok<|im_end|>"


@pytest.mark.parametrize(
    ("family", "indices"),
    [
        ("llama", [257, 258]),
        ("qwen3", {"embed_tokens": [257, 258], "lm_head": [257, 258]}),
        ("gptj", {"wte": [257, 258]}),
    ],
)
def test_an_adapter_holds_only_the_rows_of_new_markers(tmp_path, family, indices):
    make_base(tmp_path / "base", family)
    config = chat_config(
        tmp_path, lora={"rank": 4}, checkpoint={"every": 20}, optimizer={"lr": 0.01 if family == "llama" else 0.03}
    )
    train(config)
    adapter = tmp_path / "run/adapter"
    assert adapter_config(adapter)["trainable_token_indices"] == indices
    # GPT-J's head has a bias, which PEFT's wrapper would drop, so that head is saved whole.
    tall = [name for name, tensor in peft.load_peft_weights(adapter).items() if len(tensor) > 256]
    assert len(tall) == (2 if family == "gptj" else 0)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()
    assert answer(loaded, adapter) == "ok<|im_end|>"

    ids = torch.tensor([[257, 5, 258, 7]])
    for source in (adapter, max((tmp_path / "run/checkpoints").iterdir())):
        merged = tmp_path / f"merged-{source.name}"
        trainer("export", "--from", source, "--to", merged, "--merge")
        torch.testing.assert_close(load_model(merged, torch.float32)(ids).logits, loaded(ids).logits, atol=1e-4, rtol=0)
    assert answer(load_model(merged), merged) == "ok<|im_end|>"


def test_a_checkpoint_exports_the_template_that_was_trained(tmp_path):
    make_base(tmp_path / "base", "gpt2")
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    source += "{{ 'assistant: ' if add_generation_prompt }}"
    (tmp_path / "own.jinja").write_text(source)
    config = chat_config(tmp_path, train={"steps": 1}, checkpoint={"every": 1})
    train(config, "--set", f"data.chat={tmp_path / 'own.jinja'}")
    (tmp_path / "own.jinja").unlink()
    trainer("export", "--from", tmp_path / "run/checkpoints/step-1", "--to", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.chat_template, len(tokenizer), tokenizer.encode("<|end|>")) == (source, 258, [257])
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [257, 256]


@pytest.mark.parametrize("kind", ["vocab.json", "tokenizer.model"])
def test_older_kinds_of_tokenizer_gain_tokens_too(tmp_path, kind):
    base = make_model(tmp_path / "base", "gpt2" if kind == "vocab.json" else "llama", vocab_size=2000)
    if kind == "vocab.json":
        zoo.build("gpt2").model.save(str(base))
    else:
        options = dict(
            model_type="bpe", vocab_size=400, byte_fallback=True, normalization_rule_name="identity", minloglevel=2
        )
        lines = iter(["the cat sat on the mat", "a dog ran in the fog", "quick zebras jump over waves"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_prefix=base / "tokenizer", hard_vocab_limit=False, **options
        )
    make_blocks(tmp_path / "train.jsonl", LENGTH)
    train(write_config(tmp_path, model={"add_tokens": ["<tool>", "</tool>"]}, train={"steps": 1}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    ours = json.loads(run("text_driver", tmp_path / "run/model", "check", input='["<tool></tool>"]').stdout)
    first, second = tokenizer.encode("<tool></tool>", add_special_tokens=False)
    assert ours["ids"] == [[first, second]] == [[ours["size"] - 2, ours["size"] - 1]]
    assert ours["eos"] == tokenizer.eos_token_id < first
    assert tokenizer.decode([first], skip_special_tokens=True) == ""


def test_only_rows_that_were_never_trained_are_found_and_a_run_resumes_with_them(tmp_path):
    base = make_base(tmp_path / "base", "qwen3", [*MARKERS, "<unused>", "<spare>"])
    model = load_model(base, torch.float32)
    model.lm_head.weight.data[258:] = 0.5 + 0.003 * torch.randn(3, 24)
    model.save_pretrained(base)
    config = chat_config(tmp_path, lora={"rank": 2}, train={"steps": 2, "batch_size": 1})
    assert "has not learnt <|im_end|>, so" in train(config).stderr
    train(config, "--set", "train.steps=3")
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (recorded["lora"]["tokens"], recorded["model"]["add_tokens"]) == ([258], [])
    assert [row["step"] for row in read_metrics(tmp_path / "run")][-1] == 3

    train(config, "--set", "lora.tokens=[]", "--set", f"output={tmp_path / 'plain'}")
    assert "trainable_token_indices" not in adapter_config(tmp_path / "plain/adapter")


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"lora": {"targets": ["q_proj", "lm_head"], "tokens": [49, 55]}}),
        ("neox", {"lora": {"tokens": [49, 55]}, "train": {"unfreeze": ["*.embed_in.*"]}}),
        ("llama", {"lora": {"tokens": [49, 55]}, "model": {"tokenizer": "bytes"}}),
    ],
)
def test_peft_measures_our_loss_with_rows_beside_other_tensors(tmp_path, family, sections):
    base = make_model(tmp_path / "base", family)
    blocks = make_blocks(tmp_path / "train.jsonl", 3 * LENGTH)
    config = write_config(tmp_path, data={"validation": str(tmp_path / "train.jsonl")}, **sections)
    train(config, "--set", "train.steps=4", "--set", "optimizer.lr=0.03")
    loss = pytest.approx(read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"], rel=1e-5)
    assert mean_loss(load_adapter(tmp_path / "run/adapter", base, "model" in sections and 257), blocks).item() == loss
    assert json.loads(trainer("eval", "--config", config, "--json").stdout)["loss"] == loss


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_resized_adapter_from_peft_merges_with_its_rows_and_patterns(tmp_path, family):
    base = make_model(tmp_path / "base", family)
    options = {"rank_pattern": {"c_fc|up_proj": 1}, "alpha_pattern": {"1.*proj": 9}, "trainable_token_indices": [63, 2]}
    adapter = make_adapter(tmp_path / "adapter", base, vocabulary=64, **options)
    trainer("export", "--from", adapter, "--to", tmp_path / "merged", "--merge")
    ids = torch.tensor([[63, 5, 2, 62]])
    expected = load_adapter(adapter, base, 64)(ids).logits
    torch.testing.assert_close(load_model(tmp_path / "merged")(ids).logits, expected, atol=1e-5, rtol=0)
