"""What is timed: the models, and the jobs that are run on them."""

from dataclasses import dataclass, replace
from typing import Literal

LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 5e-5
CLIP_NORM = 1.0
NOISE_MULTIPLIER = 1.0
PROMPT = "def read_config(path):"

Task = Literal[
    "train", "checkpoint", "first-step", "resume", "load", "eval", "generate", "prompts", "export", "tokenize"
]


@dataclass(frozen=True)
class Model:
    family: str  # Transformers' model_type
    layers: int
    width: int
    heads: int
    vocabulary: int
    kv_heads: int = 0  # 0 in a family that has no key for it
    mlp: int = 0  # of a gated MLP; any other is four times the width
    tied: bool = False
    experts: int = 0  # each as wide as `mlp`
    active: int = 1

    def is_gated(self) -> bool:
        return self.mlp > 0

    def gemm_parameters(self) -> int:
        block = 2 * self.width**2 * (self.heads + (self.kv_heads or self.heads)) // self.heads
        block += self.width * (3 * self.mlp * self.active + self.experts) or 8 * self.width**2
        return self.layers * block + self.vocabulary * self.width

    def config(self) -> dict[str, object]:
        """The content of config.json, with no dropout."""
        common = {"model_type": self.family, "vocab_size": self.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        common |= {"tie_word_embeddings": self.tied, "use_cache": False, "pad_token_id": None}
        if self.family in ("gptj", "codegen"):
            shape = {"n_layer": self.layers, "n_embd": self.width, "n_head": self.heads, "n_positions": 2048}
            rates = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
            # The same function as gelu_new, which Transformers then computes in one pass over memory.
            gelu = {"activation_function": "gelu_pytorch_tanh"}
            return {**common, **shape, **rates, **gelu, "rotary_dim": self.width // self.heads // 4}
        shape = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads}
        shape |= {"intermediate_size": self.mlp or 4 * self.width, "max_position_embeddings": 8192}
        if self.experts:
            shape |= {"num_experts": self.experts, "num_experts_per_tok": self.active}
            shape |= {"moe_intermediate_size": self.mlp, "norm_topk_prob": True}
        if self.family == "falcon":
            return {**common, **shape, "new_decoder_architecture": True, "num_kv_heads": self.kv_heads}
        if self.family.startswith("gemma"):
            shape["head_dim"] = self.width // self.heads
        if self.kv_heads:
            return {**common, **shape, "num_key_value_heads": self.kv_heads}
        return {**common, **shape, "rotary_pct": 0.25, "use_parallel_residual": True, "hidden_act": "gelu"}

    def dense_twin(self) -> dict[str, object]:
        """The trainer's `model` section for a dense model with the parameters that one token uses here."""
        sizes = {"layers": self.layers, "hidden": self.width, "heads": self.heads, "kv_heads": self.kv_heads}
        return {"family": "qwen3", **sizes, "mlp": self.active * self.mlp, "vocabulary": self.vocabulary}


@dataclass(frozen=True)
class Case:
    model: Model
    sequence: int
    batch: int = 2  # sequences a step, over all ranks
    task: Task = "train"
    peer_micro_batch: int = 2  # the most rows that a peer runs at once
    ranks: int = 2  # of the sharded contenders, on the CPU
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["fp32", "bf16"] = "fp32"
    bf16_state: bool = False  # no fp32 masters or moments; peers that are not tuned recompute their blocks
    shared_weights: bool = True  # otherwise each contender draws its own, and losses are not compared
    uneven: bool = False  # short rows with prompts, which the trainer packs; only targets count
    one_batch: bool = False  # every step takes the same rows, so that a Poisson draw has a known size
    save_every: int = 0  # steps between the checkpoints of the task of that name
    megabytes: float = 0  # of the text to tokenize
    settings: tuple[str, ...] = ()  # for the trainer

    def new_tokens(self) -> int:
        return {"load": 1, "prompts": self.sequence // 4}.get(self.task, self.sequence)

    def attention_flops_per_token(self) -> int:
        return 6 * self.model.layers * self.sequence * self.model.width

    def flops_per_token(self, lora: bool) -> int:
        """Recomputation earns no credit. A frozen weight has two GEMMs where a trained one has three."""
        return (4 if lora else 6) * self.model.gemm_parameters() + self.attention_flops_per_token()

    def unit(self) -> str:
        if self.task == "train":
            return "target tokens/s" if self.uneven else "tokens/s"
        return "MB/s" if self.task == "tokenize" else "seconds"

    def miniature(self) -> "Case":
        """The same kind of job, in a moment and on the CPU."""
        model = Model(
            self.model.family,
            2,
            64,
            4 if self.model.family == "codegen" else 2,
            1024,
            min(self.model.kv_heads, 1),
            min(self.model.mlp, 176),
        )
        model = replace(model, tied=self.model.tied, experts=min(self.model.experts, 8))
        model = replace(model, active=min(self.model.active, 2))
        sizes = replace(self, sequence=max(32, self.sequence // 16), batch=min(self.batch, 8))
        return replace(sizes, model=model, device="cpu", megabytes=self.megabytes / 100)


GPTJ_178M = Model("gptj", 6, 1024, 4, 50400)
GPTJ_1B = Model("gptj", 4, 4096, 16, 50400)
GPTJ_6B = Model("gptj", 28, 4096, 16, 50400)
PYTHIA_70M = Model("gpt_neox", 6, 512, 8, 50304)
PYTHIA_160M = Model("gpt_neox", 12, 768, 12, 50304)
PYTHIA_1400M = Model("gpt_neox", 24, 2048, 16, 50304)
SMOLLM2_135M = Model("llama", 30, 576, 9, 49152, kv_heads=3, mlp=1536, tied=True)
LLAMA_17M = Model("llama", 4, 512, 8, 8192, kv_heads=8, mlp=1376, tied=True)
LLAMA3_8B = Model("llama", 32, 4096, 32, 128256, kv_heads=8, mlp=14336)
QWEN25_500M = Model("qwen2", 24, 896, 14, 151936, kv_heads=2, mlp=4864, tied=True)
QWEN25_7B = Model("qwen2", 28, 3584, 28, 152064, kv_heads=4, mlp=18944)
MIXTURE_110M = Model("qwen3_moe", 4, 512, 8, 8192, kv_heads=8, mlp=256, experts=64, active=8)
TINY = Model("gptj", 2, 128, 2, 1024)

# About 200M parameters each, in the proportions of the family's published models.
FAMILIES_200M = {
    "gemma": Model("gemma", 10, 512, 2, 256000, kv_heads=1, mlp=4096, tied=True),
    "gemma2": Model("gemma2", 16, 512, 2, 256000, kv_heads=1, mlp=2048, tied=True),
    "gemma3": Model("gemma3_text", 16, 512, 2, 262144, kv_heads=1, mlp=2048, tied=True),
    "phi": Model("phi", 16, 768, 12, 51200, kv_heads=12),
    "phi3": Model("phi3", 20, 768, 8, 32064, kv_heads=8, mlp=2048),
    "olmo2": Model("olmo2", 16, 640, 5, 100352, kv_heads=5, mlp=1728),
    "olmo3": Model("olmo3", 16, 640, 5, 100278, kv_heads=5, mlp=1728),
    "smollm3": Model("smollm3", 24, 512, 4, 128256, kv_heads=1, mlp=2752, tied=True),
    "granite": Model("granite", 20, 768, 12, 49152, kv_heads=3, mlp=3072, tied=True),
    "falcon": Model("falcon", 24, 768, 12, 65024, kv_heads=1, tied=True),
    "starcoder2": Model("starcoder2", 26, 768, 6, 49152, kv_heads=1, tied=True),
    "codegen": Model("codegen", 16, 768, 12, 51200),
    "stablelm": Model("stablelm", 16, 768, 12, 50304, kv_heads=12, mlp=2048),
}

LENGTHS = (1024, 2048, 4096, 8192)
ONE_AT_A_TIME = ("train.micro_batch_size=1", "memory.recompute=none")
GPU = Case(GPTJ_1B, 2048, 8, peer_micro_batch=4, device="cuda", precision="bf16", shared_weights=False)

CASES = {
    "gptj-178m": Case(GPTJ_178M, 2048, peer_micro_batch=1),
    "pythia-160m": Case(PYTHIA_160M, 1024),
    "smollm2-135m": Case(SMOLLM2_135M, 512),
    **{f"{name}-200m": Case(model, 512) for name, model in FAMILIES_200M.items()},
    "small-job": Case(PYTHIA_160M, 128),
    "instructions": Case(SMOLLM2_135M, 512, peer_micro_batch=8, uneven=True),
    **{
        f"length-{n}": Case(LLAMA_17M, n, LENGTHS[-1] // n, peer_micro_batch=1, settings=ONE_AT_A_TIME) for n in LENGTHS
    },
    "experts-64": Case(MIXTURE_110M, 1024, 4, peer_micro_batch=4),
    "odd-widths": Case(Model("llama", 6, 650, 5, 30011, kv_heads=1, mlp=1733, tied=True), 500),
    "one-over-a-tile": Case(PYTHIA_70M, 513),
    "three-ranks": Case(PYTHIA_70M, 256, 3, ranks=3),
    "pythia-1.4b": Case(PYTHIA_1400M, 128, shared_weights=False),
    "private-128": Case(PYTHIA_70M, 128, 64, peer_micro_batch=8, one_batch=True),
    "private-1024": Case(Model("gpt_neox", 4, 384, 6, 8192), 1024, 64, one_batch=True),
    "first-step": Case(SMOLLM2_135M, 128, task="first-step"),
    "resume": Case(SMOLLM2_135M, 128, task="resume"),
    "export": Case(SMOLLM2_135M, 128, task="export"),
    "load": Case(SMOLLM2_135M, 1, task="load"),
    "eval": Case(SMOLLM2_135M, 512, 8, task="eval"),
    "generate": Case(SMOLLM2_135M, 128, task="generate"),
    "generate-batch": Case(SMOLLM2_135M, 256, 64, task="prompts"),
    "tokenize": Case(SMOLLM2_135M, 512, task="tokenize", megabytes=20),
    "tokenize-large": Case(SMOLLM2_135M, 512, task="tokenize", megabytes=200),
    "checkpoint": Case(GPTJ_178M, 256, task="checkpoint", save_every=3),
    "small-checkpoint": Case(Model("gptj", 4, 512, 4, 8192), 512, task="checkpoint", save_every=3),
    "tiny": Case(TINY, 128),
    "tiny-checkpoint": Case(TINY, 128, task="checkpoint", save_every=3),
    "gpu-gptj-1b": GPU,
    "gpu-gptj-6b": replace(GPU, model=GPTJ_6B, batch=32, peer_micro_batch=2, bf16_state=True),
    "gpu-gptj-6b-offloaded": replace(GPU, model=GPTJ_6B, batch=32),
    "gpu-qwen2.5-7b": replace(GPU, model=QWEN25_7B, sequence=1024, batch=512, peer_micro_batch=2, bf16_state=True),
    "gpu-pythia-1.4b": replace(GPU, model=PYTHIA_1400M, batch=32, peer_micro_batch=8),
    "gpu-qwen2.5-0.5b": replace(GPU, model=QWEN25_500M, sequence=1024, batch=128, peer_micro_batch=16),
    "gpu-pythia-160m": replace(GPU, model=PYTHIA_160M, batch=32, peer_micro_batch=16),
    "gpu-llama3-8b": replace(GPU, model=LLAMA3_8B, batch=16, peer_micro_batch=2),
    "gpu-short-records": replace(GPU, model=PYTHIA_1400M, sequence=384, batch=128, uneven=True, one_batch=True),
    "gpu-private": replace(GPU, model=PYTHIA_1400M, sequence=1024, batch=64, one_batch=True),
    "gpu-checkpoint": replace(GPU, batch=32, task="checkpoint", save_every=20),
}
