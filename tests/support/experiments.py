"""Small Transformers models and data, and runs of the trainer on them."""

import copy
import json
import random

import torch
import transformers
import yaml
from support.programs import DEVICE, mpirun, trainer

VOCABULARY = 61
LENGTH = 16
LLAMA = dict(hidden_size=24, intermediate_size=37, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
NEOX = dict(hidden_size=32, intermediate_size=37, num_hidden_layers=2, num_attention_heads=4, rotary_pct=0.5)
GPT = dict(n_embd=24, n_inner=37, n_layer=2, n_head=4, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
LLAMA3_ROTARY = dict(
    rope_type="llama3", rope_theta=100.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0
) | dict(original_max_position_embeddings=16)
BY_TYPE = dict(full_attention=LLAMA3_ROTARY, sliding_attention=dict(rope_type="default", rope_theta=7.0))
BOTH_TYPES = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"], rope_parameters=BY_TYPE)
GEMMA = LLAMA | dict(head_dim=10, attention_bias=True)
GEMMA3 = GEMMA | BOTH_TYPES | dict(query_pre_attn_scalar=7)
CAPS = dict(attn_logit_softcapping=1.5, final_logit_softcapping=2.0)
FALCON = dict(hidden_size=24, ffn_hidden_size=37, num_hidden_layers=2, num_attention_heads=4)
GROUPED_FALCON = FALCON | dict(new_decoder_architecture=True, num_kv_heads=2)
MULTIPLIERS = dict(embedding_multiplier=3.0, attention_multiplier=0.7, residual_multiplier=0.4, logits_scaling=2.5)
PARTLY_ROTATED = LLAMA | dict(hidden_size=32, partial_rotary_factor=0.5)
FAMILIES = {
    "gptj": ("gptj", GPT | dict(rotary_dim=4)),
    "neox": ("gpt_neox", NEOX),
    "neox-serial-tied": ("gpt_neox", NEOX | dict(use_parallel_residual=False, tie_word_embeddings=True)),
    "gpt2": ("gpt2", GPT),
    "gpt2-untied": ("gpt2", GPT | dict(tie_word_embeddings=False)),
    "llama": ("llama", LLAMA | dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True)),
    "llama3": ("llama", LLAMA | dict(rope_parameters=LLAMA3_ROTARY)),
    "mistral": ("mistral", LLAMA | dict(sliding_window=5)),
    "qwen2": ("qwen2", LLAMA | dict(use_sliding_window=True, sliding_window=4, max_window_layers=1)),
    "qwen3": ("qwen3", LLAMA | dict(head_dim=10)),
    "gemma": ("gemma", GEMMA | dict(num_key_value_heads=1)),
    "gemma2": ("gemma2", GEMMA | CAPS | dict(sliding_window=4, query_pre_attn_scalar=7)),
    "gemma3": ("gemma3_text", GEMMA3 | dict(final_logit_softcapping=2.0)),
    "phi": ("phi", PARTLY_ROTATED | dict(qk_layernorm=True)),
    "phi3": ("phi3", PARTLY_ROTATED | dict(sliding_window=5)),
    "olmo2": ("olmo2", LLAMA | dict(attention_bias=True)),
    "olmo3": ("olmo3", LLAMA | BOTH_TYPES),
    "smollm3": ("smollm3", LLAMA | dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=4)),
    "granite": ("granite", LLAMA | MULTIPLIERS | dict(attention_bias=True, mlp_bias=True)),
    "falcon": ("falcon", FALCON),
    "falcon-grouped": ("falcon", GROUPED_FALCON | dict(bias=True)),
    "starcoder2": ("starcoder2", LLAMA | dict(sliding_window=5)),
    "codegen": ("codegen", GPT | dict(n_embd=48, n_head=8, rotary_dim=4)),
    "stablelm": ("stablelm", PARTLY_ROTATED | dict(qk_layernorm=True, use_qkv_bias=True, use_parallel_residual=True)),
}
# Other settings of those, for the tests of gradients alone.
VARIANTS = {
    "falcon-serial": ("falcon", FALCON | dict(multi_query=False, parallel_attn=False, bias=True, activation="silu")),
    "falcon-one-norm": ("falcon", GROUPED_FALCON | dict(num_ln_in_parallel_attn=1, tie_word_embeddings=False)),
    "gemma2-uncapped": ("gemma2", GEMMA | dict.fromkeys(CAPS) | dict(hidden_activation="gelu")),
    "phi-plain": ("phi", PARTLY_ROTATED),
    "stablelm-serial": ("stablelm", PARTLY_ROTATED),
}
QWEN_MOE = LLAMA | dict(moe_intermediate_size=11, num_experts_per_tok=2)
MIXTURES = {
    "mixtral": ("mixtral", LLAMA | dict(num_local_experts=4, sliding_window=5)),
    "qwen2_moe": ("qwen2_moe", QWEN_MOE | dict(num_experts=5, shared_expert_intermediate_size=13, mlp_only_layers=[0])),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE | dict(num_experts=6, norm_topk_prob=True, head_dim=10)),
    "olmoe": ("olmoe", LLAMA | dict(num_experts=8, num_experts_per_tok=3)),
}


def make_model(folder, family, dtype=torch.float32, max_shard_size="5GB", **changes):
    """Saves a seeded model in which no tensor is constant, and returns its folder."""
    kind, shape = (FAMILIES | VARIANTS | MIXTURES)[family]
    tokens = dict(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, pad_token_id=None, max_position_embeddings=32)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **copy.deepcopy(shape | tokens | changes))
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_model(folder, dtype=torch.float64):
    """Loads a folder in Transformers, which must find every tensor and no other."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def make_blocks(path, tokens, seed=0):
    """Writes seeded ids as one document, and returns the blocks that the trainer cuts from it."""
    generator = random.Random(seed)
    ids = [generator.randrange(1, VOCABULARY) for _ in range(tokens)]
    path.write_text(json.dumps({"input_ids": ids}) + "\n")
    return [ids[start : start + LENGTH] for start in range(0, tokens, LENGTH)]


def mean_loss(model, blocks):
    """The mean over all targets of the blocks, run one by one."""
    total = 0
    for block in blocks:
        ids = torch.tensor([block])
        total = total + torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum")
    return total / sum(len(block) - 1 for block in blocks)


def write_config(folder, **sections):
    """A config for folder/base and folder/train.jsonl, in the data's order. `sections` are merged into it."""
    config = {
        "output": str(folder / "run"),
        "device": DEVICE,
        "model": {"path": str(folder / "base")},
        "data": {
            "train": str(folder / "train.jsonl"),
            "sequence_length": LENGTH,
            "shuffle": False,
            "append_eos": False,
        },
        "train": {"precision": "fp32"},
    }
    for name, section in sections.items():
        config[name] = config.get(name, {}) | section if isinstance(section, dict) else section
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def train(config, *arguments, ranks=1, **options):
    arguments = ("--config", config, *arguments)
    return trainer(*arguments, **options) if ranks == 1 else mpirun(ranks, "trainer", *arguments, **options)


def evaluate(config, *arguments, **options):
    """What `trainer eval` prints."""
    return json.loads(trainer("eval", "--config", config, "--json", *arguments, **options).stdout)


def read_metrics(output, key="loss"):
    """The rows of metrics.jsonl that have `key`."""
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]
