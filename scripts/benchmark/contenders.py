"""Who is timed: the trainer's set-ups, and the peers'."""

from dataclasses import dataclass
from typing import Literal

from benchmark.cases import Case


@dataclass(frozen=True)
class Contender:
    title: str
    rival: str | None = None  # for a peer, the trainer's set-up that does the same job
    zero: int | None = None  # the ZeRO stage on several ranks; None is one process with every core
    deepspeed: bool = False
    lora: bool = False
    compiled: bool = False
    tuned: bool = False  # SDPA in every family, Liger's fused loss on a GPU, and no recomputation
    recompute: bool = False
    packed: bool = False  # a peer joins uneven rows as the trainer does, instead of padding them
    private: Literal["trainer", "hooks", "ghost"] | None = None
    precision: Literal["bf16", "fp8"] | None = None  # in place of the case's
    masked: bool = False  # oneDNN may not use the processor's bf16 instructions
    stock: bool = False  # a peer keeps PyTorch's own GEMM library and allocator settings
    experts: Literal["eager", "grouped_mm"] | None = None  # Transformers' implementation of them
    dense: bool = False  # trains a dense model with as many active parameters

    def can_run(self, case: Case) -> bool:
        if (self.experts or self.dense) and not case.model.experts:
            return False
        if case.task == "checkpoint":
            return self in (CONTENDERS["trainer"], CONTENDERS["fsdp2"])
        if case.task != "train":
            peer = "tokenizers" if case.task == "tokenize" else "transformers"
            return self in (CONTENDERS["trainer-single"], CONTENDERS[peer])
        if self == CONTENDERS["tokenizers"] or (case.uneven and self.rival and (self.zero or self.private)):
            return False
        return case.one_batch or not self.private


CONTENDERS = {
    "trainer": Contender("trainer, ZeRO-3", zero=3),
    "trainer-unsharded": Contender("trainer, no sharding", zero=0),
    "fsdp2": Contender("FSDP2", "trainer", zero=3),
    "fsdp2-checkpointing": Contender("FSDP2, checkpointing", "trainer", zero=3, recompute=True),
    "fsdp2-stock": Contender("FSDP2, as installed", "trainer", zero=3, stock=True),
    "deepspeed-2": Contender("DeepSpeed ZeRO-2", "trainer", zero=2, deepspeed=True),
    "deepspeed-3": Contender("DeepSpeed ZeRO-3", "trainer", zero=3, deepspeed=True),
    "trainer-single": Contender("trainer"),
    "transformers": Contender("Transformers", "trainer-single"),
    "transformers-stock": Contender("Transformers, as installed", "trainer-single", stock=True),
    "compiled": Contender("Transformers, blocks compiled", "trainer-single", compiled=True),
    "tuned": Contender("Transformers, tuned", "trainer-single", compiled=True, tuned=True),
    "transformers-packed": Contender("Transformers, packed", "trainer-single", packed=True),
    "transformers-loop": Contender("Transformers, a loop over the experts", "trainer-single", experts="eager"),
    "transformers-grouped": Contender("Transformers, grouped GEMMs", "trainer-single", experts="grouped_mm"),
    "trainer-dense": Contender("trainer, dense with the same active parameters", dense=True),
    "tokenizers": Contender("tokenizers", "trainer-single"),
    "trainer-bf16": Contender("trainer, bf16", precision="bf16"),
    "transformers-bf16": Contender("Transformers, bf16", "trainer-bf16", precision="bf16"),
    "trainer-masked": Contender("trainer, bf16 hardware masked", masked=True),
    "trainer-bf16-masked": Contender("trainer, bf16, bf16 hardware masked", precision="bf16", masked=True),
    "trainer-fp8": Contender("trainer, fp8", precision="fp8"),
    "trainer-lora": Contender("trainer, LoRA", lora=True),
    "peft": Contender("PEFT, LoRA", "trainer-lora", lora=True),
    "peft-tuned": Contender("PEFT, LoRA, tuned", "trainer-lora", lora=True, compiled=True, tuned=True),
    "trainer-private": Contender("trainer, private", private="trainer"),
    "trainer-lora-private": Contender("trainer, LoRA, private", lora=True, private="trainer"),
    "opacus-hooks": Contender("Opacus, hooks", "trainer-private", private="hooks"),
    "opacus-ghost": Contender("Opacus, ghost clipping", "trainer-private", private="ghost"),
}
