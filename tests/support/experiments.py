"""Small Transformers models and data, and runs of the trainer on them."""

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
}


def make_model(folder, family, dtype=torch.float32, max_shard_size="5GB", **changes):
    """Saves a seeded model in which no tensor is constant, and returns its folder."""
    kind, shape = FAMILIES[family]
    tokens = dict(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, max_position_embeddings=32)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **(shape | tokens | changes))
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_model(folder, dtype=torch.float64):
    """Loads a folder in Transformers, which must find every tensor and no other."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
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
