"""What is timed: the models and batches, and the contenders that train them."""

from dataclasses import dataclass
from typing import Literal

LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 5e-5
CLIP_NORM = 1.0


@dataclass(frozen=True)
class Case:
    family: Literal["gptj", "gpt_neox"]
    layers: int
    width: int
    heads: int
    vocabulary: int
    sequence: int
    batch: int = 2  # sequences a step, over all ranks
    peer_micro_batch: int = 2  # the most sequences that a peer runs at once
    device: Literal["cpu", "cuda"] = "cpu"  # fp32 on the CPU, bf16 on a GPU
    bf16_state: bool = False  # no fp32 masters or moments; the peers recompute their blocks
    save_every: int = 0  # if set, the case measures how long a checkpoint holds up training

    def flops_per_token(self, lora: bool) -> int:
        """Recomputation earns no credit. A frozen weight has two products where a trained one has three."""
        gemm_parameters = 12 * self.layers * self.width**2 + self.vocabulary * self.width
        return (4 if lora else 6) * gemm_parameters + 6 * self.layers * self.sequence * self.width

    def model_config(self) -> dict[str, object]:
        """The content of config.json, with no dropout."""
        rotary = self.width // self.heads // 4
        common = {"model_type": self.family, "vocab_size": self.vocabulary, "tie_word_embeddings": False}
        common |= {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        if self.family == "gptj":
            shape = {"n_layer": self.layers, "n_embd": self.width, "n_head": self.heads, "rotary_dim": rotary}
            rates = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
            return {**common, **shape, **rates, "n_positions": 2048, "activation_function": "gelu_new"}
        shape = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads}
        shape |= {"intermediate_size": 4 * self.width, "max_position_embeddings": 2048}
        return {**common, **shape, "rotary_pct": 0.25, "use_parallel_residual": True, "hidden_act": "gelu"}


CASES = {
    "gptj-178m": Case("gptj", 6, 1024, 4, 50400, 2048, peer_micro_batch=1),
    "pythia-160m": Case("gpt_neox", 12, 768, 12, 50304, 1024),
    "checkpoint": Case("gptj", 6, 1024, 4, 50400, 256, save_every=3),
    "small-checkpoint": Case("gptj", 4, 512, 4, 8192, 512, save_every=3),
    "tiny": Case("gptj", 2, 128, 2, 1024, 128),
    "tiny-checkpoint": Case("gptj", 2, 128, 2, 1024, 128, save_every=3),
    "gpu-gptj-1b": Case("gptj", 4, 4096, 16, 50400, 2048, batch=8, peer_micro_batch=4, device="cuda"),
    "gpu-gptj-6b": Case("gptj", 28, 4096, 16, 50400, 2048, batch=8, peer_micro_batch=4, device="cuda", bf16_state=True),
    "gpu-checkpoint": Case(
        "gptj", 4, 4096, 16, 50400, 2048, batch=32, peer_micro_batch=4, device="cuda", save_every=20
    ),
}
DEFAULT_CASES = ["gptj-178m", "pythia-160m"]


@dataclass(frozen=True)
class Contender:
    title: str
    rival: str | None = None  # for a peer, the trainer set-up that does the same job
    sharded: bool = False
    lora: bool = False
    compiled: bool = False


CONTENDERS = {
    "trainer": Contender("trainer, ZeRO-3", sharded=True),
    "fsdp2": Contender("Transformers, FSDP2", rival="trainer", sharded=True),
    "trainer-single": Contender("trainer"),
    "transformers": Contender("Transformers, eager", rival="trainer-single"),
    "compiled": Contender("Transformers, blocks compiled", rival="trainer-single", compiled=True),
    "trainer-lora": Contender("trainer, LoRA", lora=True),
    "peft": Contender("PEFT, LoRA", rival="trainer-lora", lora=True),
}
# Compiling takes minutes and a C++ compiler on PATH.
DEFAULT_CONTENDERS = [name for name, contender in CONTENDERS.items() if not contender.compiled]
