"""Every family's reading of config.json, against the keys and defaults that Transformers declares for it."""

import json

import pytest
from support.programs import run
from transformers import AutoConfig

MODEL_TYPES = [
    "gptj",
    "gpt_neox",
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "codegen",
    "falcon",
    "phi",
    "starcoder2",
    "phi3",
    "olmo2",
    "olmo3",
    "smollm3",
    "granite",
    "stablelm",
    "gemma",
    "gemma2",
    "gemma3_text",
]
# They change no loss and no gradient. For pad_token_id, see docs/models.md.
HARMLESS = {"use_cache", "bos_token_id", "pad_token_id", "transformers_version", "pretraining_tp", "n_ctx"}
HARMLESS |= {"reorder_and_upcast_attn", "classifier_dropout", "is_decoder", "model_type"}
# These matter only beside another setting, or where a list that Transformers fills in is missing.
DEPENDENT = {"max_window_layers", "use_sliding_window", "no_rope_layer_interval", "_sliding_window_pattern"}
DEPENDENT |= {"original_max_position_embeddings", "partial_rotary_factor", "num_kv_heads", "eos_token_id"}
UNUSED = {("phi3", "embd_pdrop")}
# Transformers' default rates are not zero here, so a change shows nothing.
UNUSED |= {("gpt2", key) for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop")}


def describe(folder, config):
    """The description, or the refusal."""
    (folder / "config.json").write_text(json.dumps(config))
    done = run("description_probe", "model", folder / "config.json", status=None)
    return json.loads(done.stdout) | {"config": None} if done.returncode == 0 else done.stderr


def spelt_out(config):
    return json.loads(AutoConfig.for_model(**config).to_json_string(use_diff=True))


def arithmetic(description):
    return description | {"exported": None} if isinstance(description, dict) else description


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "gemma3"])
def test_defaults_and_exports_are_read_as_transformers_reads_them(tmp_path, model_type):
    ours = describe(tmp_path, {"model_type": model_type})
    assert arithmetic(describe(tmp_path, spelt_out({"model_type": model_type}))) == arithmetic(ours)
    again = describe(tmp_path, spelt_out(json.loads(ours["exported"])))
    ours["sizes"][6] += 8
    assert arithmetic(again) | {"has_dropout": None} == arithmetic(ours) | {"has_dropout": None}


@pytest.mark.parametrize("model_type", ["gemma3_text", "olmo3"])
def test_rotary_settings_by_block_in_the_keys_of_version_4(tmp_path, model_type):
    config = {"model_type": model_type, "rope_theta": 300.0, "rope_local_base_freq": 20.0}
    config |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 3}
    ours = describe(tmp_path, config)
    for same in (config, json.loads(ours["exported"])):
        theirs = describe(tmp_path, spelt_out(same))
        assert (theirs["rotaries"], theirs["windows"]) == (ours["rotaries"], ours["windows"])
    assert len({tuple(each) for each in ours["rotaries"]}) == 2


def changed(value):
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, int | float):
        return value * 2 or 0.5
    return "relu" if isinstance(value, str) else value[::-1] + value[:1] if isinstance(value, list) else {"type": "x"}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_key_is_ignored(tmp_path, model_type):
    config = spelt_out({"model_type": model_type, "num_hidden_layers": 6})
    usual = arithmetic(describe(tmp_path, config))
    keys = [key for key in config.keys() - HARMLESS - DEPENDENT if not key.startswith("summary_")]
    ignored = {key for key in keys if arithmetic(describe(tmp_path, config | {key: changed(config[key])})) == usual}
    assert len(keys) > 8
    ignored -= {"sliding_window"} if config.get("use_sliding_window") is False else set()
    assert {(model_type, key) for key in ignored} <= UNUSED
