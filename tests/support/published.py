"""An offline hub cache with the shapes of the models that recipes and docs name, which is all that a plan reads."""

import json
import os


def shape(kind, layers, hidden, heads, mlp, vocabulary, **others):
    sizes = dict(num_hidden_layers=layers, hidden_size=hidden, num_attention_heads=heads, intermediate_size=mlp)
    return dict(model_type=kind, vocab_size=vocabulary, max_position_embeddings=2048) | sizes | others


# Transformers' defaults for the first three types are these very models.
MODELS = {
    "EleutherAI/gpt-j-6b": {"model_type": "gptj"},
    "EleutherAI/gpt-neox-20b": {"model_type": "gpt_neox"},
    "openai-community/gpt2": {"model_type": "gpt2"},
    "EleutherAI/pythia-160m": shape("gpt_neox", 12, 768, 12, 3072, 50304),
    "meta-llama/Llama-3.1-8B": shape(
        "llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8, max_position_embeddings=131072
    ),
    "Qwen/Qwen3-30B-A3B": shape("qwen3_moe", 48, 2048, 32, 6144, 151936, head_dim=128, max_position_embeddings=40960),
    "HuggingFaceTB/SmolLM2-135M": shape(
        "llama", 30, 576, 9, 1536, 49152, num_key_value_heads=3, tie_word_embeddings=True
    ),
}
MODELS["HuggingFaceTB/SmolLM2-135M-Instruct"] = MODELS["HuggingFaceTB/SmolLM2-135M"]


def offline_hub(folder):
    """Fills a cache in `folder`, and returns an environment that uses it alone."""
    commit = "0" * 40
    for name, config in MODELS.items():
        repository = folder / f"models--{name.replace('/', '--')}"
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text(json.dumps(config))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    return os.environ | {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
