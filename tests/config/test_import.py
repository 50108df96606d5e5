"""`trainer import`, with Transformers' own flags and defaults as the oracle."""

import dataclasses
import json
import random
import re
import shlex

import pytest
import transformers
import yaml
from support.imports import Imported, keys_of
from support.programs import trainer

REQUIRED = ["--model_name_or_path", "m", "--train_file", "t.txt", "--output_dir", "o"]
GPTJ = """--model_name_or_path EleutherAI/gpt-j-6b --per_device_train_batch_size 1 --output_dir out
    --overwrite_output_dir --bf16 --do_train --max_train_samples 64 --num_train_epochs 1 --dataset_name wikitext
    --dataset_config wikitext-2-v1 --save_strategy no --report_to none --block_size 2048 --gradient_checkpointing True
    --fsdp "full_shard auto_wrap" --fsdp_transformer_layer_cls_to_wrap GPTJBlock"""


def saved(path, settings):
    path.write_text(json.dumps(settings, indent="\t"))
    return path


def test_a_command_line_for_gptj_fits_eight_gpus(tmp_path):
    words = shlex.split(GPTJ)
    found = Imported("--ranks", 8, "--", *words)
    found.has({"output": "out", "train.batch_size": 8, "train.epochs": 1, "train.precision": "bf16"})
    found.has({"parallel.sharding": "zero3", "memory.recompute": "full", "checkpoint.every": "never"})
    found.has({"data.max_sequences": 64, "data.sequence_length": 2048, "data.append_eos": False})
    found.has({"data.train": ["hf://datasets/Salesforce/wikitext/wikitext-2-v1/train-*.parquet"]})
    assert {word for word in words if word.startswith("--")} <= found.named
    assert (found.unsupported, found.warnings) == ([], "")
    assert found.plan(tmp_path, 8)["fits"]


def test_the_defaults_are_those_of_transformers(tmp_path):
    theirs = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    (tmp_path / "run.yaml").write_text(Imported("--ranks", 4, "--", *REQUIRED).text)
    ours = keys_of(yaml.safe_load(trainer("check", "--config", tmp_path / "run.yaml").stdout))
    names = {"train.epochs": "num_train_epochs", "train.seed": "seed", "train.clip_norm": "max_grad_norm"}
    names |= {"optimizer.lr": "learning_rate", "optimizer.eps": "adam_epsilon", "checkpoint.every": "save_steps"}
    names |= {"optimizer.weight_decay": "weight_decay", "optimizer.schedule": "lr_scheduler_type"}
    assert {key: ours[key] for key in names} == {key: theirs[name] for key, name in names.items()}
    assert ours["optimizer.betas"] == [theirs["adam_beta1"], theirs["adam_beta2"]]
    assert (ours["train.batch_size"], ours["train.precision"]) == (4 * theirs["per_device_train_batch_size"], "fp32")


def test_every_flag_of_transformers_is_known():
    fields = [field for field in dataclasses.fields(transformers.TrainingArguments) if field.init]
    flags = [f"--{f.name}={getattr(f.default, 'value', f.default)}" for f in fields if f.default not in (None, "")]
    flags += [f"--{f.name}=1" for f in fields if f.default is None and not re.search("deepspeed|_config|_kw", f.name)]
    found = Imported("--", *flags)
    assert {flag.partition("=")[0] for flag in flags} <= found.named
    assert "setting is unknown" not in found.text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--learning-rate=3e-4 --bf16 False --fp16 yes", {"optimizer.lr": 3e-4, "train.precision": "fp16"}),
        ("--num_train_epochs 2 --max_steps 10", {"train.steps": 10, "train.epochs": None}),
        ("--max_steps -1 --num_train_ep 2", {"train.steps": None, "train.epochs": 2}),
        ("--warmup_steps 0 --warmup_ratio 0.03", {"optimizer.warmup": 0.03}),
        ("--warmup_steps 7 --warmup_ratio 0.03", {"optimizer.warmup": 7}),
        ("--warmup_steps 7 --lr_scheduler_type constant", {"optimizer.warmup": None, "optimizer.schedule": "constant"}),
        (
            "--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{\"min_lr_rate\": 0.1}'",
            {"optimizer.min_lr": 5e-6},
        ),
        ("--optim sgd --adam_beta2 0.9", {"optimizer.name": "sgd", "optimizer.betas": None}),
        ("--eval_strategy steps --logging_steps 20", {"train.eval_every": 20, "data.validation": 0.05}),
        ("--max_steps 50 --save_steps 0.25 --save_total_limit 3", {"checkpoint.every": 13, "checkpoint.keep": 3}),
        ("--per_device_train_batch_size 2 --gradient_accumulation_steps 3", {"train.batch_size": 96}),
        ("--fsdp hybrid_shard offload", {"parallel.shard_group": 8, "memory.offload": "all"}),
        ("--fsdp --fsdp_config '{\"reshard_after_forward\": false}'", {"parallel.sharding": "zero2"}),
        ("--save_strategy epoch --eval_strategy steps --eval_steps 0.5", {"train.eval_every": "1.5 epochs"}),
        ("--eval_strategy epoch --load_best_model_at_end", {"train.eval_every": "epoch", "train.result": "best"}),
        ("--fsdp ''", {"parallel.sharding": "none"}),
    ],
)
def test_flags(flags, expected):
    found = Imported("--ranks", 16, "--", *REQUIRED, *shlex.split(flags))
    found.has(expected)
    assert found.unsupported == []


def test_what_is_unsupported_is_listed_with_a_warning():
    found = Imported("--", *REQUIRED, "--optim", "adafactor", "--no_keep_linebreaks", "--lora_r", "8")
    assert found.unsupported == ["--optim", "--no_keep_linebreaks", "--lora_r"]
    assert "3 settings are unsupported" in found.warnings
    assert "give --ranks" in found.warnings


def test_deepspeed_takes_auto_from_the_flags_and_overrides_the_rest(tmp_path):
    settings = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9]}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_max_lr": "auto"}},
        "zero_optimization": {"stage": 3.0, "offload_optimizer": {"device": "nvme", "nvme_path": "/fast"}},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 4,
    }
    file = saved(tmp_path / "ds.json", settings)
    flags = [*REQUIRED, *shlex.split("--bf16 --learning_rate 2e-5 --warmup_steps 9 --lr_scheduler_type cosine")]
    found = Imported("--ranks", 2, "--", *flags, "--deepspeed", file)
    found.has({"train.precision": "bf16", "optimizer.lr": 2e-5, "optimizer.warmup": 9, "optimizer.betas": [0.8, 0.9]})
    found.has(
        {
            "optimizer.schedule": "constant",
            "train.batch_size": 64,
            "train.clip_norm": 1,
            "parallel.reduce_dtype": "bf16",
        }
    )
    found.has({"parallel.sharding": "zero3", "memory.offload": "optimizer", "memory.offload_path": "/fast"})
    assert "--lr_scheduler_type" in found.needless
    assert Imported("--ranks", 2, "--", *flags, "--deepspeed", json.dumps(settings)).keys == found.keys


def test_deepspeed_alone_has_its_own_defaults_and_asks_for_the_rest(tmp_path):
    found = Imported(saved(tmp_path / "ds.json", {"train_batch_size": 1e2, "optimizer": {"type": "Adam"}}))
    found.has({"train.batch_size": 100, "optimizer.lr": 1e-3, "optimizer.schedule": "constant", "train.clip_norm": 1})
    found.has({"train.precision": "fp32", "parallel.sharding": "none"})
    filled = re.sub(r"^# (output|model.path|data.train): .*", r"\1: x", found.text, flags=re.M)
    (tmp_path / "run.yaml").write_text(filled)
    trainer("check", "--config", tmp_path / "run.yaml")


ADAM = {"optimizer": {"type": "Adam", "params": {"lr": 2e-5}}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gradient_clipping": 0}, {"train.clip_norm": 0, "parallel.reduce_dtype": None}),
        ({"fp16": {"enabled": True}}, {"parallel.reduce_dtype": "fp16"}),
        ({"bf16": {"enabled": True}}, {"parallel.reduce_dtype": "bf16"}),
        ({"bf16": {"enabled": True}, "communication_data_type": "fp32"}, {"parallel.reduce_dtype": "fp32"}),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}}}, {"optimizer.lr": 1e-3}),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 3e-4}}}, {"optimizer.lr": 3e-4}),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto"}}}, {"optimizer.lr": 2e-5}),
        ({"scheduler": {"type": "WarmupLR"}}, {"optimizer.lr": 2e-5}),
        ({"scheduler": {"type": "WarmupCosineLR"}}, {"optimizer.lr": 2e-5}),
    ],
)
def test_deepspeeds_defaults(tmp_path, settings, expected):
    Imported(saved(tmp_path / "ds.json", ADAM | settings)).has(expected)


LLAMA = {"norm": "rmsnorm", "pos_emb": "rotary", "rms_norm_epsilon": 1e-6, "use_bias_in_attn_linear": False}


@pytest.mark.parametrize(
    ("settings", "expected", "unsupported"),
    [
        ({"norm": "rmsnorm"}, {"model.family": "gpt2"}, "norm"),
        ({"norm": "rmsnorm", "pos_emb": "rotary"}, {"model.family": "neox"}, "norm"),
        (
            {"activation": "swiglu"},
            {"model.family": "llama", "model.mlp": 128},
            "norm pos_emb rms_norm_epsilon use_bias_in_attn_linear use_bias_in_mlp",
        ),
        (LLAMA | {"activation": "swiglu", "use_bias_in_mlp": False, "intermediate_size": 900}, {"model.mlp": 300}, ""),
        (LLAMA | {"activation": "silu", "mlp_type": "llama"}, {"model.family": "llama", "model.mlp": 256}, ""),
        ({"expansion_factor": 2.5, "mlp_multiple_of": 64}, {"model.mlp": 256}, ""),
        ({"clip_grad": 5, "precision": "bfloat16"}, {"train.clip_norm": None, "parallel.reduce_dtype": "bf16"}, ""),
        ({"fp32_allreduce": True, "precision": "fp16"}, {"parallel.reduce_dtype": "fp32"}, ""),
        ({"train_data_paths": ["a", "b"], "train_epochs": 2}, {"train.epochs": 2}, "train_data_weights"),
    ],
)
def test_an_absent_neox_key_has_its_default(tmp_path, settings, expected, unsupported):
    size = {"num_layers": 2, "hidden_size": 96, "num_attention_heads": 4}
    found = Imported(saved(tmp_path / "neox.yml", size | settings))
    found.has(expected)
    assert found.unsupported == unsupported.split()


def test_neox_files_are_merged(tmp_path):
    (tmp_path / "model.yml").write_text(
        '{"num-layers": 2, "hidden-size": 64, "num_attention_heads": 4, "pos-emb": "rotary", "seq-length": 32,\n'
        '"model-parallel-size": 2, "train_micro_batch_size_per_gpu": 3, "train-iters": 10, "lr-decay-iters": 20,}'
    )
    local = {"data-path": "d", "save": "s", "seq_length": 16, "tokenizer-type": "HFTokenizer", "vocab-file": "v.json"}
    found = Imported("--ranks", 8, tmp_path / "model.yml", saved(tmp_path / "local.yml", local))
    found.has({"model.family": "neox", "model.rotary": 16, "model.tied": True, "model.parallel_residual": False})
    found.has({"output": "s", "data.train": ["d"], "data.sequence_length": 16, "data.validation": 0.03})
    found.has({"train.batch_size": 12, "train.seed": 1234, "optimizer.warmup": 0.01, "model.tokenizer": "v.json"})
    assert found.unsupported == ["lr-decay-iters"]
    assert "seq_length is given again" in found.warnings


@pytest.mark.parametrize(
    ("file", "ranks", "expected"),
    [
        ("deepspeed/alpaca_offload.json", 8, {"parallel.sharding": "zero3", "memory.offload": "all"}),
        ("deepspeed/dolly_a100.json", 8, {"train.precision": "bf16", "optimizer.schedule": "constant"}),
        ("deepspeed/habana_zero2.json", 8, {"parallel.sharding": "zero2", "optimizer.schedule": None}),
        ("gpt-neox-yaml/20B.yml", 96, {"train.batch_size": 1536, "model.rotary": 24, "data.validation": 0.004}),
        ("gpt-neox-yaml/pythia-160M.yml", 32, {"train.batch_size": 1024, "optimizer.min_lr": 6e-5}),
    ],
)
def test_published_files(public_data, tmp_path, file, ranks, expected):
    found = Imported("--ranks", ranks, public_data / file)
    found.has(expected)
    assert set(keys_of(yaml.safe_load((public_data / file).read_text()))) <= found.named
    assert "setting is unknown" not in found.text
    tokenizer = f"model.tokenizer={public_data / 'tokenizers/gpt2'}"
    model = tokenizer if "model.family" in found.keys else "model.path=EleutherAI/gpt-j-6b"
    (tmp_path / "run.yaml").write_text(found.text)
    trainer("check", "--config", tmp_path / "run.yaml", "--set=output=o", "--set=data.train=t", f"--set={model}")


def test_no_setting_is_lost_whatever_its_company(tmp_path):
    choices = {
        "fp16.enabled": [True, False, "auto"],
        "bf16.enabled": [True, False, None],
        "optimizer.type": ["Adam", "SGD", "Lamb"],
        "optimizer.params.betas": [[0.9, 0.9], "auto"],
        "optimizer.params.momentum": [0.5],
        "optimizer.params.lr": [1e-3, "auto"],
        "scheduler.type": ["WarmupLR", "WarmupCosineLR", "OneCycle"],
        "scheduler.params.warmup_max_lr": [2e-3],
        "scheduler.params.total_num_steps": [9, "auto"],
        "zero_optimization.stage": [0, 2, 3],
        "zero_optimization.mics_shard_size": [-1, 2],
        "zero_optimization.offload_param.device": ["cpu", "none"],
        "train_batch_size": [64, "auto"],
        "train_micro_batch_size_per_gpu": [2],
        "gradient_accumulation_steps": [4],
        "never_heard.of": [1, {}, [1]],
    }
    neox = {"num_layers": [2], "hidden_size": [8], "norm": ["rmsnorm", "scalenorm"], "pos_emb": ["rotary", "alibi"]}
    neox |= {
        "min_lr": [0],
        "lr_decay_style": ["constant", "exponential"],
        "split": ["1,1"],
        "valid_data_paths": [["v"]],
    }
    flags = ["--bf16", "--fp16=no", "--max_steps=5", "--num_train_epochs=2", "--warmup_ratio=1", "--save_steps=0.5"]
    flags += ["--dataset_name=a/b", "--train_file=t", "--fsdp=no_shard", "--eval_steps=3", "--learning_rate=1"]
    generator = random.Random(0)
    for trial in range(30):
        pool = choices | (neox if trial % 3 == 1 else {})
        settings = {name: generator.choice(pool[name]) for name in generator.sample(sorted(pool), 10)}
        tree = {}
        for name, value in settings.items():
            *path, last = name.split(".")
            node = tree
            for part in path:
                node = node.setdefault(part, {})
            node[last] = value
        words = generator.sample(flags, 6) if trial % 3 == 2 else []
        found = Imported(saved(tmp_path / "source.json", tree), "--", *words)
        assert {*settings, *(word.partition("=")[0] for word in words)} <= found.named
        assert not found.translated & set(found.needless)


@pytest.mark.parametrize(
    "text", ["a\nprivacy: {}", "x # y", "{train.seed}", "no", "a\u2028lora: {}\u0085b: 1", "[é, \"'"]
)
def test_users_text_stays_text(tmp_path, text):
    plain = Imported("--", *REQUIRED)
    found = Imported("--", *REQUIRED, "--output_dir", text, "--train_file", text, "--run_name", text, f"--z{text}")
    assert found.keys.keys() == plain.keys.keys()
    assert found.keys["data.train"] == [text]
    (tmp_path / "run.yaml").write_text(found.text)
    resolved = yaml.safe_load(trainer("check", "--config", tmp_path / "run.yaml").stdout)
    assert resolved["output"] == text.replace("{", "{{").replace("}", "}}")


def test_secrets_are_not_copied():
    inline = json.dumps({"comet": {"api_key": "hunter2"}})
    found = Imported("--", *REQUIRED, "--token", "hunter2", "--hub_tok=hunter2", "--deepspeed", inline)
    assert {"--token", "--hub_tok", "comet.api_key"} <= found.named
    assert "hunter2" not in found.text + found.warnings
    inline = json.dumps({"store": {"password": "hunter2"}})
    flags = ["--train_file", "https://name:hunter2@example.org/a.txt", "--run_name", "hf_" + "hunter2" * 5]
    found = Imported("--", *REQUIRED, *flags, "--deepspeed", inline, "--optim_args", "auth=hunter2")
    assert "hunter2" not in found.text + found.warnings


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "found no setting"),
        (None, ["--", "python", "run_clm.py", "--bf16"], "only the flags that follow run_clm.py"),
        (None, ["--", "--dataset", "x"], "could be --dataset_name or --dataset_config_name"),
        (None, ["--", "--learning_rate", "fast"], "--learning_rate would make optimizer.lr fast"),
        (None, ["--", "--bf16", "maybe"], "--bf16 is maybe; it must be true or false"),
        (None, ["--", "--output_dir"], "--output_dir"),
        ('{\n"zero_optimization": {"stage": 4}}', [], "source.json:2: zero_optimization.stage"),
        ('{"train_batch_size": 4, // four\n"bf16": {"enabled": true}}', [], "JSON has no comments"),
        ("[1]", [], "holds no settings"),
        ('{"name": "x"}', [], "found no setting"),
        ('{"model_parallel_size": 2, "train_micro_batch_size_per_gpu": 1}', ["--ranks", 3], "a multiple of tensor 2"),
        ('{"num_layers": 2}', ["--", "--bf16"], "both GPT-NeoX and run_clm.py"),
    ],
)
def test_bad_input(tmp_path, content, arguments, message):
    if content is not None:
        (tmp_path / "source.json").write_text(content)
        arguments = [tmp_path / "source.json", *arguments]
    done = trainer("import", *arguments, status=2)
    assert message in done.stderr
    assert done.stdout == ""
