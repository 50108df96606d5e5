"""Every option that describes the experiment changes what a run computes."""

import functools
import json
import re

import pytest
import yaml
from support.experiments import make_model, read_metrics, train
from support.programs import DEVICE, trainer

NEW = "model={path: null, family: neox, layers: 1, hidden: 32, heads: 2}"
LLAMA = "model={path: null, family: llama, layers: 1, hidden: 32, heads: 2}"
MIXTURE = "model={path: null, family: mixtral, layers: 1, hidden: 32, heads: 2}"
PROMPT = 'data={prompt: "{title}", completion: "{text}"}'
CHAT = "data={chat: chatml, sequence_length: 160}"
DATED = "data={chat: dated.jinja, sequence_length: 160}"
TEXT = "data.train=lines.txt"
SGD = "optimizer.name=sgd"
FROZEN = "train.freeze=[transformer.h.*]"
LORA = "lora.rank=2"

# From a setting that the options need, or none, to a value for each of them.
CHANGES = {
    None: {
        "model.path": "other",
        "model.init": "random",
        "model.tokenizer": "merges",
        "model.add_tokens": "[has]",
        "model.dropout": 0.1,
        "data.train": "other.jsonl",
        "data.validation": "other.jsonl",
        "data.sequence_length": 12,
        "data.text_field": "title",
        "data.completion": '"{text}!"',
        "data.append_eos": "false",
        "data.packing": "documents",
        "data.shuffle": "false",
        "data.format": "text",
        "data.max_sequences": 3,
        "train.steps": 2,
        "train.epochs": 0.1,
        "train.batch_size": 3,
        "train.precision": "bf16",
        "train.clip_norm": 0.1,
        "train.seed": 1,
        "train.freeze": "[lm_head.bias]",
        "train.eval_every": 1,
        "optimizer.name": "sgd",
        "optimizer.lr": 0.02,
        "optimizer.betas": "[0.9, 0.5]",
        "optimizer.eps": 1e-3,
        "optimizer.weight_decay": 0.1,
        "optimizer.schedule": "cosine",
        "optimizer.min_lr": 0.005,
        "optimizer.warmup": 2,
    },
    NEW: {
        "model.family": "gptj",
        "model.layers": 2,
        "model.hidden": 48,
        "model.heads": 4,
        "model.mlp": 20,
        "model.vocabulary": 300,
        "model.rotary": 8,
        "model.tied": "true",
        "model.parallel_residual": "false",
    },
    LLAMA: {"model.kv_heads": 1, "model.rope_scaling": "{type: linear, factor: 4}"},
    MIXTURE: {"model.experts": 4, "model.active_experts": 1, "model.router_loss": 1},
    TEXT: {"data.split_text": "lines"},
    "data.sequence_length=160": {"data.chat": "chatml"},
    "data.validation=0.25": {"data.version": 1},
    DATED: {"data.chat_date": "2001-02-03", "data.chat_variables": "{mood: glad}"},
    PROMPT: {"data.prompt": '"{title}:"'},
    CHAT: {"data.messages_field": "other_messages"}
    | {f"data.{role}_template": '"<{content}>"' for role in ("system", "user", "assistant", "tool")},
    SGD: {"optimizer.momentum": 0.5},
    "train.precision=bf16": {"optimizer.state": "bf16"},
    FROZEN: {"train.unfreeze": "[transformer.h.0.ln_1.bias]"},
    LORA: {"lora.rank": 3, "lora.alpha": 8, "lora.dropout": 0.1, "lora.targets": "[q_proj]", "lora.base": "nf4"}
    | {"lora.tokens": "[97]"},
}
# These leave the losses as they are. The hub's, the data's, the layouts' and the stopping tests cover them.
OTHERS = {"model.revision", "model.context", "data.cache", "train.micro_batch_size", "train.time_limit"}
OTHERS |= {"train.result", "train.patience"}  # test_best.py


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    """From some settings to the training and validation losses of a short run with them."""
    folder = tmp_path_factory.mktemp("options")
    for name, width in (("base", 64), ("other", 32)):
        make_model(folder / name, "gptj", vocab_size=257, n_embd=width, n_layer=1, max_position_embeddings=160)
        turns = [{"role": role, "content": role[:2]} for role in ("system", "user", "tool", "assistant")]
        row = {"title": name, "messages": turns, "other_messages": turns[1:]}
        rows = (json.dumps(row | {"text": f"{name} has {7**i}"}) + "\n" for i in range(12))
        (folder / f"{name}.jsonl").write_text("".join(rows))
    (folder / "lines.txt").write_text("one line\nand another\n" * 4)
    (folder / "dated.jinja").write_text("{{ mood }}{{ strftime_now('%Y') }}{{ messages | join(attribute='content') }}")
    (folder / "merges").mkdir()
    (folder / "merges/merges.txt").write_text("b a\n")
    (folder / "merges/vocab.json").write_text(json.dumps(small_vocabulary()))
    config = {
        "output": "run",
        "device": DEVICE,
        "model": {"path": "base", "tokenizer": "bytes"},
        "data": {"train": "base.jsonl", "validation": "base.jsonl", "sequence_length": 16, "cache": "cache"},
        "train": {"steps": 3, "batch_size": 2, "precision": "fp32"},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every": "never"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))

    @functools.cache
    def run(*settings):
        output = tmp_path_factory.mktemp("run")
        train("config.yaml", *(f"--set={s}" for s in (*settings, f"output={output}") if s), cwd=folder)
        return [row[key] for key in ("loss", "eval_loss") for row in read_metrics(output, key)]

    return run


def small_vocabulary():
    return {token: i for i, token in enumerate(["<|endoftext|>", "ba", *"Ġabehs0123456789"])}


@pytest.mark.parametrize(("setting", "key"), [(setting, key) for setting, keys in CHANGES.items() for key in keys])
def test_the_option_changes_the_losses(losses, setting, key):
    assert losses(setting, f"{key}={CHANGES[setting][key]}") != pytest.approx(losses(setting), rel=1e-6)


def test_a_run_that_is_repeated_keeps_its_losses(losses):
    assert losses("data.cache=elsewhere") == pytest.approx(losses(None), rel=1e-6)


def test_no_option_is_left_out():
    keys = set(re.findall(r"^((?:model|data|train|optimizer|lora)\.\w+)", trainer("options").stdout, re.MULTILINE))
    assert keys == OTHERS.union(*CHANGES.values())
