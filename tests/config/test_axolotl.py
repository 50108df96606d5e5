"""`trainer import` of axolotl's YAML, and the answers to other tools' keys in a config."""

import json
import random
import re

import pytest
import yaml
from support.imports import Imported
from support.programs import trainer

QLORA = """
base_model: org/model
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: true
adapter: qlora
lora_model_dir:
lora_r: 8
lora_alpha: 24
lora_dropout: 0.05
lora_target_linear: true
lora_modules_to_save: [lm_head]
chat_template: chatml
datasets:
  - {path: data/chats.jsonl, type: chat_template, field_messages: turns, roles_to_train: [assistant]}
dataset_prepared_path: prepared
val_set_size: 0.05
output_dir: ./out
sequence_len: 4096
sample_packing: true
pad_to_sequence_len: true
wandb_project:
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 3
optimizer: adamw_torch_fused
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
learning_rate: 2e-4
warmup_ratio: 0.1
bf16: auto
tf32: auto
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}
flash_attention: true
logging_steps: 1
evals_per_epoch: 4
saves_per_epoch: 1
early_stopping_patience: 3
special_tokens: {pad_token: <pad>}
fsdp_config: {offload_params: true, reshard_after_forward: true, state_dict_type: FULL_STATE_DICT}
"""
LEAST = {"base_model": "org/model", "datasets": [{"path": "a.jsonl", "type": "completion"}]}


def imported(folder, settings, *arguments):
    """Every import must name each setting, and be a sound config."""
    settings = yaml.safe_load(settings) if isinstance(settings, str) else settings
    (folder / "axolotl.yml").write_text(yaml.safe_dump(settings))
    found = Imported(*arguments, "axolotl.yml", cwd=folder)
    assert set(settings) - {"deepspeed"} <= {name.partition(".")[0] for name in found.named}
    (folder / "run.yaml").write_text(found.text)
    trainer("check", "--config", folder / "run.yaml")
    return found


def test_a_qlora_config(tmp_path):
    found = imported(tmp_path, QLORA, "--ranks", 8)
    found.has({"model.path": "org/model", "output": "./out", "train.batch_size": 64, "train.micro_batch_size": 2})
    found.has({"lora.base": "nf4", "lora.rank": 8, "lora.alpha": 24, "lora.targets": ["all-linear"]})
    found.has({"data.train": ["data/chats.jsonl"], "data.chat": "chatml", "data.messages_field": "turns"})
    found.has({"data.sequence_length": 4096, "data.packing": "documents", "data.validation": 0.05})
    found.has({"optimizer.lr": 2e-4, "optimizer.min_lr": 2e-5, "optimizer.warmup": 0.1, "train.epochs": 3})
    found.has({"train.eval_every": "0.25 epochs", "checkpoint.every": "epoch", "train.unfreeze": ["*lm_head.*"]})
    found.has({"train.result": "best", "train.patience": 3, "train.precision": "auto"})
    found.has({"parallel.sharding": "zero3", "memory.offload": "all", "memory.recompute": "full"})
    assert (found.unsupported, found.warnings) == ([], "")


def test_absent_keys_have_axolotls_defaults(tmp_path):
    found = imported(tmp_path, LEAST, "--ranks", 2)
    found.has({"train.batch_size": 2, "data.sequence_length": 512, "data.packing": "none", "data.validation": None})
    found.has({"optimizer.schedule": "cosine", "optimizer.warmup": 0.03, "checkpoint.every": "epoch"})
    found.has({"output": "model-out", "checkpoint.keep": 4, "train.epochs": None, "lora.rank": None})


OWN = {"system_prompt": "Be {brief}. ", "field_instruction": "q", "field_output": "a", "format": "Q: {instruction}\n"}
CASES = [
    ({"micro_batch_size": 2, "batch_size": 6}, {"train.batch_size": 24}, ""),
    ({"micro_batch_size": 3, "tensor_parallel_size": 2}, {"train.batch_size": 6, "parallel.tensor": 2}, ""),
    ({"micro_batch_size": 3, "context_parallel_size": 2}, {"train.batch_size": 6, "parallel.context": 2}, ""),
    ({"bf16": "auto", "fp16": True}, {"train.precision": "fp16"}, ""),
    ({"bf16": False}, {"train.precision": "fp32"}, ""),
    ({"max_steps": 50, "num_epochs": 2, "save_steps": 0.1}, {"train.steps": 50, "checkpoint.every": 5}, ""),
    ({"val_set_size": 0.1, "eval_steps": 20, "save_strategy": "no"}, {"train.eval_every": 20}, ""),
    ({"val_set_size": 200, "load_best_model_at_end": True}, {}, "load_best_model_at_end val_set_size"),
    ({"adapter": "lora", "lora_target_modules": ["q_proj"]}, {"lora.targets": ["q_proj"], "lora.base": "native"}, ""),
    ({"adapter": "lora", "lora_model_dir": "old"}, {"model.path": "old"}, ""),
    ({"lora_r": 8, "lora_model_dir": "old"}, {"lora.rank": None, "model.path": "org/model"}, ""),
    ({"deepspeed": {"zero_optimization": {"stage": 2}}}, {"parallel.sharding": "zero2"}, ""),
    ({"deepspeed": "absent/zero2.json"}, {}, "deepspeed"),
    ({"fsdp": ["full_shard"], "fsdp_config": {"fsdp_offload_params": False}}, {"parallel.sharding": "zero3"}, ""),
    (
        {"optimizer": "adamw_bnb_8bit", "train_on_inputs": True, "wandb_project": "p", "never_heard": 1},
        {},
        "never_heard optimizer train_on_inputs wandb_project",
    ),
    (
        {"datasets": [{"path": "org/set", "type": "completion", "field": "body", "split": "train[:10%]"}]},
        {"data.train": ["hf://datasets/org/set/**/train-*.parquet"], "data.text_field": "body"},
        "datasets.0.split",
    ),
    (
        {
            "datasets": [
                {"path": "org/set", "data_files": "a.json", "revision": "v1"},
                {"path": "csv", "data_files": ["b.csv"]},
            ]
        },
        {"data.train": ["hf://datasets/org/set@v1/a.json", "b.csv"]},
        "",
    ),
    (
        {"datasets": [{"path": "./rows", "type": OWN}]},
        {"data.train": ["./rows/*"], "data.prompt": "Be {{brief}}. Q: {q}\n", "data.completion": "{a}"},
        "",
    ),
    ({"test_datasets": [{"path": "v.jsonl", "type": "completion"}]}, {"data.validation": ["v.jsonl"]}, ""),
    (
        {"datasets": [{"path": "a.json", "type": "alpaca"}, {"path": "b.csv", "type": "completion", "field": "body"}]},
        {"data.train": [{"files": ["a.json"]}, {"files": ["b.csv"], "text_field": "body"}]},
        "",
    ),
    (
        {"datasets": [{"path": "a.json", "type": "chat_template"}], "chat_template_kwargs": {"enable_thinking": False}},
        {"data.chat": "auto", "data.chat_variables.enable_thinking": False},
        "",
    ),
    (
        {"tokens": ["<a>"], "special_tokens": {"additional_special_tokens": ["<b>"], "eos_token": "<a>"}},
        {"model.add_tokens": ["<a>", "<b>"]},
        "special_tokens.eos_token",
    ),
    (
        {"overrides_of_model_config": {"rope_scaling": {"type": "yarn", "factor": 4}}},
        {"model.rope_scaling.type": "yarn", "model.rope_scaling.factor": 4},
        "",
    ),
    ({"expert_parallel_size": 2}, {"parallel.expert": 2, "train.batch_size": 4}, ""),
    (
        {"rl": "dpo", "rl_beta": 0.3, "datasets": [{"path": "a.json", "type": "chatml.default"}]},
        {"preference.loss": "dpo", "preference.beta": 0.3, "data.chat": "chatml", "data.packing": "none"},
        "",
    ),
    ({"rl": "grpo"}, {"preference.loss": None}, "rl"),
    ({"pretraining_dataset": "org/set"}, {"data.packing": "concat"}, ""),
]


@pytest.mark.parametrize(("settings", "expected", "unsupported"), CASES)
def test_settings(tmp_path, settings, expected, unsupported):
    found = imported(tmp_path, LEAST | settings, "--ranks", 4)
    found.has(expected)
    assert found.unsupported == unsupported.split()


def test_no_setting_is_lost_whatever_its_company(tmp_path):
    draw = random.Random(0)
    pool = [*yaml.safe_load(QLORA).items(), *(item for settings, _, _ in CASES for item in settings.items())]
    for _ in range(25):
        found = imported(tmp_path, LEAST | dict(draw.sample(pool, 25)), "--ranks", 4)
        assert not found.translated & set(found.needless)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch_size": "many"}, "micro_batch_size would make train.micro_batch_size many"),
        ({"datasets": ["a.jsonl"]}, "it must be a list of maps"),
        ({"datasets": [{"path": f"{i}.txt"} for i in range(201)]}, "more than 200 data sets"),
    ],
)
def test_bad_input(tmp_path, settings, message):
    (tmp_path / "axolotl.yml").write_text(json.dumps(LEAST | settings))
    assert message in trainer("import", tmp_path / "axolotl.yml", status=2).stderr


def answer(folder, setting):
    (folder / "ours.yaml").write_text(f"output: o\nmodel.path: m\ndata.train: t\n{setting}\n")
    return trainer("check", "--config", folder / "ours.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max_seq_length: 8", "ours.yaml:4: unknown key max_seq_length; did you mean data.sequence_length?"),
        ("train: {load_best_model_at_end: true}", "did you mean train.result: best?"),
        ("report: {wandb: true}", "which W&B can read"),
        ("lora: {r: 8}", "did you mean lora.rank?"),
        ("lr_scheduler: cosine", "did you mean optimizer.schedule?"),
        ("neftune_noise_alpha: 5", "no such setting here: the loss is plain cross-entropy"),
        ("train: {device: cpu}", "did you mean device?"),
        ("train: tatsu-lab/alpaca", "data.train: files, or hf://datasets/OWNER/NAME/GLOB"),
    ],
)
def test_another_tools_key_gets_our_name(tmp_path, setting, message):
    assert message in answer(tmp_path, setting)


def test_the_answer_to_a_key_is_what_it_is_imported_as(tmp_path):
    found = imported(tmp_path, QLORA, "--ranks", 1)
    sources = {name: set() for name in yaml.safe_load(QLORA)}
    for key, comment in zip(found.keys, re.findall(r"^[^#\n]+  # ([^;\n]*)", found.text, re.M), strict=True):
        for name in comment.split(", "):
            sources.get(name, set()).add(key)
    sources = {name: keys for name, keys in sources.items() if keys and name not in ("optimizer", "adapter")}
    assert len(sources) > 20
    for name, keys in sources.items():
        assert re.search(r"did you mean ([\w.]+)", answer(tmp_path, f"{name}: 1"))[1] in keys


def test_a_hub_id_as_data_says_how_to_name_its_files(tmp_path):
    model = {"family": "gpt2", "layers": 1, "hidden": 8, "heads": 1, "tokenizer": "bytes"}
    for entry, advised in (("tatsu-lab/alpaca", True), ("data/train.jsonl", False)):
        (tmp_path / "run.yaml").write_text(json.dumps({"output": "o", "model": model, "data": {"train": entry}}))
        said = trainer("preview", "--config=run.yaml", cwd=tmp_path, status=2).stderr
        assert (f"hf://datasets/{entry}/" in said) == advised
