"""Descriptions and exported configs against the models that Transformers and PEFT build."""

import json

import peft
import pytest
import torch
from support.programs import run
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = ["gptj", "neox", "gpt2", "llama", "mistral", "qwen2", "qwen3"]
MODEL_TYPES = [family.replace("neox", "gpt_neox") for family in FAMILIES]
SMALL = {"num_hidden_layers": 3, "hidden_size": 96, "num_attention_heads": 4, "vocab_size": 99}
GROUPED = SMALL | {"num_key_value_heads": 2, "intermediate_size": 40}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
CASES = [
    ("gptj", SMALL | {"rotary_dim": 6, "n_inner": 50, "tie_word_embeddings": True, "activation_function": "gelu"}),
    ("gpt2", {"n_layer": 2, "n_embd": 30, "n_head": 3, "tie_word_embeddings": False, "layer_norm_epsilon": 1e-3}),
    ("gpt_neox", SMALL | {"rotary_pct": 0.5, "rotary_emb_base": 500, "use_parallel_residual": False}),
    ("gpt_neox", SMALL | {"rotary_pct": 0.3, "attention_bias": False, "hidden_dropout": 0.1}),
    ("gpt_neox", SMALL | {"rope_scaling": {"type": "linear", "factor": 3.0}, "tie_word_embeddings": True}),
    ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "eos_token_id": [3, 7]}),
    ("llama", {"num_hidden_layers": 1, "max_position_embeddings": 131072, "rope_theta": 5e5, "rope_scaling": LLAMA3}),
    ("llama", GROUPED | {"rope_theta": 100000, "tie_word_embeddings": True, "rope_scaling": None}),
    ("mistral", GROUPED | {"sliding_window": None, "head_dim": 32, "rope_theta": 1e6, "initializer_range": 0.1}),
    ("qwen2", GROUPED | {"sliding_window": 5, "max_window_layers": 1, "attention_dropout": 0.1}),
    ("qwen2", GROUPED | SLIDING | {"max_window_layers": 1, "num_key_value_heads": None}),
    ("qwen3", GROUPED | SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
    ("qwen3", GROUPED | {"attention_bias": True, "head_dim": 16}),
]


def probe(mode, argument):
    return json.loads(run("description_probe", mode, argument).stdout)


def build(folder, text):
    folder.mkdir()
    (folder / "config.json").write_text(text)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def parameter_shapes(ours):
    """The tensors that a description implies."""
    layers, hidden, heads, kv_heads, size, mlp, vocabulary, context = ours["sizes"]
    norm_bias, qkv_bias, out_bias, mlp_bias, head_bias = ours["biases"]
    embedding, positions, final_norm, head, blocks = ours["outer"]
    norm = ((hidden,), norm_bias)
    q, kv = heads * size, kv_heads * size
    qkv = [((rows, hidden), qkv_bias) for rows in ([q + 2 * kv] * 3 if ours["fused"] else [q, kv, kv])]
    inner = [norm, norm, *qkv, *[((size,), False)] * 2, ((hidden, q), out_bias)]
    inner += [((mlp, hidden), mlp_bias)] * 2 + [((hidden, mlp), mlp_bias)]
    modules = {embedding: ((vocabulary, hidden), False), positions: ((context, hidden), False), final_norm: norm}
    modules[head.replace("embed_out", "lm_head")] = ((vocabulary, hidden), head_bias)
    for i in range(layers):
        modules |= {f"{blocks}.{i}.{name}": what for name, what in zip(ours["inner"], inner, strict=True) if name}
    modules.pop("", None)
    shapes = {f"{name}.bias": shape[:1] for name, (shape, bias) in modules.items() if bias}
    for name, (shape, _) in modules.items():
        shapes[f"{name}.weight"] = shape[::-1] if ours["input_major"] and name.startswith(blocks) else shape
    return shapes


def frequencies(model):
    if model.config.model_type == "gpt2":
        return torch.zeros(0)
    if model.config.model_type == "gptj":
        from transformers.models.gptj.modeling_gptj import create_sinusoidal_positions

        return torch.atan2(*create_sinusoidal_positions(2, model.config.rotary_dim)[1].chunk(2))
    return type(model.base_model.rotary_emb)(model.config).inv_freq


def assert_same_model(ours, model):
    config = model.config
    assert parameter_shapes(ours) == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    rotary = getattr(config, "rope_parameters", None) or {}
    context = config.max_position_embeddings * (rotary["factor"] if rotary.get("rope_type") == "linear" else 1)
    assert (ours["sizes"][2], ours["sizes"][7]) == (config.num_attention_heads, context)
    assert ours["tied"] == (model.lm_head.weight is model.get_input_embeddings().weight)
    assert ours["qk_norm"] == any("q_norm" in name for name in model.state_dict())
    assert ours["init_std"] == config.initializer_range
    torch.testing.assert_close(torch.tensor(ours["frequencies"]), frequencies(model), rtol=4e-7, atol=0)

    norm = model.get_submodule(ours["outer"][2])
    assert ours["norm_eps"] == (getattr(norm, "eps", None) or norm.variance_epsilon)
    blocks = model.get_submodule(ours["outer"][4])
    activation = getattr(blocks[0].mlp, "act", None) or blocks[0].mlp.act_fn
    x, functions = torch.linspace(-3, 3, 50), torch.nn.functional
    expected = [functions.gelu(x, approximate="tanh"), functions.gelu(x), functions.silu(x)][ours["activation"]]
    torch.testing.assert_close(activation(x), expected)
    parallel = getattr(blocks[0], "use_parallel_residual", False)
    assert ours["residual"] == (2 if config.model_type == "gptj" else int(parallel))
    everywhere = getattr(config, "sliding_window", None)
    windows = [getattr(getattr(block, "self_attn", None), "sliding_window", everywhere) for block in blocks]
    assert ours["windows"] == [window or 0 for window in windows]
    eos = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    assert ours["eos"] == [token for token in eos if token is not None and token < config.vocab_size]


def dropout_rates(model):
    rates = {name: module.p for name, module in model.named_modules() if isinstance(module, torch.nn.Dropout)}
    return rates | {"attn_dropout": getattr(model.config, "attention_dropout", 0)}


def check(tmp_path, text):
    model = build(tmp_path / "given", text)
    ours = probe("model", tmp_path / "given/config.json")
    assert_same_model(ours, model)
    assert ours["has_dropout"] == any(dropout_rates(model).values())

    exported = build(tmp_path / "exported", ours["exported"])
    ours["sizes"][6] += 8
    assert_same_model(ours, exported)
    assert exported.config.dtype == torch.bfloat16
    assert exported.config.architectures == [type(model).__name__]
    for name, rate in dropout_rates(exported).items():
        assert rate == (0 if name.endswith("attn_dropout") else 0.25)
    # Version 4 would ignore these keys.
    keys = json.loads(ours["exported"])
    assert "rope_parameters" not in keys
    assert keys["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_missing_keys_take_the_defaults_of_transformers(tmp_path, model_type):
    check(tmp_path, json.dumps({"model_type": model_type}))


@pytest.mark.parametrize(("model_type", "keys"), CASES)
@pytest.mark.parametrize("version", [4, 5])
def test_options(tmp_path, model_type, keys, version):
    text = json.dumps({"model_type": model_type, **keys})
    check(tmp_path, text if version == 4 else AutoConfig.for_model(**json.loads(text)).to_json_string())


@pytest.mark.parametrize("name", ["gpt-j-6b", "gpt-neox-20b", "pythia-160m"])
def test_published_configs(tmp_path, public_data, name):
    check(tmp_path, (public_data / "model-configs" / name / "config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_new_models(tmp_path, family):
    ours = probe("new", family)
    assert (ours["sizes"][:5], ours["eos"], ours["has_dropout"]) == ([2, 98, 7, 7, 14], [49], False)
    check(tmp_path, ours["config"])


def lora_scales(base, folder):
    model = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(folder), low_cpu_mem_usage=True)
    return {name: module.scaling["default"] for name, module in model.named_modules() if hasattr(module, "lora_A")}


@pytest.mark.filterwarnings("error:fan_in_fan_out", "error:Unexpected keyword")
@pytest.mark.parametrize("family", ["gptj", "neox", "gpt2", "llama"])
@pytest.mark.parametrize("rslora", [False, True])
def test_adapters_keep_their_modules_and_scale(tmp_path, family, rslora):
    text = probe("new", family)["config"]
    options = {"r": 3, "lora_alpha": 5, "use_rslora": rslora, "fan_in_fan_out": family == "gpt2"}
    peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options).save_pretrained(tmp_path / "given")
    expected = lora_scales(build(tmp_path / "base", text), tmp_path / "given")

    done = run("description_probe", "adapter", tmp_path / "base/config.json", tmp_path / "given/adapter_config.json")
    (tmp_path / "adapter_config.json").write_text(done.stdout)
    assert isinstance(json.loads(done.stdout)["target_modules"], list)
    assert len(expected) >= 8
    assert lora_scales(build(tmp_path / "again", text), tmp_path) == pytest.approx(expected, rel=1e-15)
