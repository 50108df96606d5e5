"""The suites: which contenders meet on which cases, and the goals that the trainer is held to."""

from dataclasses import dataclass

from benchmark.cases import FAMILIES_200M, LENGTHS


@dataclass(frozen=True)
class Goal:
    """`ours` is `least` times as fast as the fastest of `others`; with no others, as the machine's GEMM rate."""

    ours: str
    others: list[str]
    least: float


@dataclass(frozen=True)
class Rate:
    """On one H100, `ours` trains so many tokens of the case a second."""

    case: str
    ours: str
    tokens_per_second: int


@dataclass(frozen=True)
class Suite:
    title: str
    cases: dict[str, list[str]]  # the contenders of each
    goals: list[Goal]
    by_length: bool = False  # the cases differ in sequence length alone
    rates: tuple[Rate, ...] = ()


SHARDED_PEERS = ["fsdp2", "fsdp2-checkpointing", "deepspeed-2", "deepspeed-3"]
PEERS = [*SHARDED_PEERS, "transformers", "compiled"]
FULL = ["trainer", "fsdp2", "deepspeed-2", "deepspeed-3", "trainer-single", "transformers", "compiled"]
LAYOUTS = ["trainer", "trainer-unsharded", "trainer-single"]
ALONE = ["trainer-single", "transformers"]
LORA = ["trainer-lora", "peft"]
OPACUS = ["opacus-hooks", "opacus-ghost"]
PRIVATE = ["trainer-single", "trainer-private", *OPACUS]
PRECISIONS = ["trainer-single", "trainer-bf16", "transformers-bf16", "trainer-masked", "trainer-bf16-masked"]
EXPERT_PEERS = ["transformers-loop", "transformers-grouped"]
TUNED = ["trainer-single", "tuned"]

FULL_GOALS = [Goal("trainer", SHARDED_PEERS, 2), Goal("trainer", PEERS, 1.5)]
ALONE_GOAL = Goal("trainer-single", ["transformers", "tokenizers"], 1.5)
LORA_GOAL = Goal("trainer-lora", ["peft"], 2)
PRIVATE_GOALS = [Goal("trainer-private", ["trainer-single"], 0.9), Goal("trainer-private", OPACUS, 2.5)]

SUITES = {
    "full": Suite(
        "Full fine-tuning",
        {
            "gptj-178m": FULL,
            "pythia-160m": FULL,
            "smollm2-135m": [*FULL, "fsdp2-checkpointing", "fsdp2-stock", "transformers-stock"],
        },
        [*FULL_GOALS, Goal("trainer", [], 0.85)],
    ),
    "families": Suite("The other families", {f"{name}-200m": ALONE for name in FAMILIES_200M}, [ALONE_GOAL]),
    "sharding": Suite(
        "The cost of sharding",
        {"pythia-160m": LAYOUTS, "smollm2-135m": LAYOUTS},
        [Goal("trainer", ["trainer-unsharded"], 0.95), Goal("trainer", ["trainer-single"], 0.95)],
    ),
    "small": Suite("Small jobs", {"small-job": FULL}, [Goal("trainer", PEERS, 2), Goal("trainer-single", PEERS, 2)]),
    "instructions": Suite(
        "Instruction data of uneven length",
        {"instructions": [*ALONE, "transformers-packed"]},
        [Goal("trainer-single", ["transformers"], 3)],
    ),
    "bf16": Suite(
        "bf16 against fp32",
        {"smollm2-135m": PRECISIONS},
        [Goal("trainer-bf16", ["trainer-single"], 1), Goal("trainer-bf16-masked", ["trainer-masked"], 0.9)],
    ),
    "long": Suite(
        "Long sequences",
        {f"length-{n}": ALONE if n == LENGTHS[-1] else ["trainer-single"] for n in LENGTHS},
        [ALONE_GOAL],
        by_length=True,
    ),
    "start": Suite("From command to first step", {"first-step": ALONE}, [Goal("trainer-single", ["transformers"], 5)]),
    "commands": Suite(
        "Other commands",
        {name: ALONE for name in ("eval", "generate", "export", "load", "resume")}
        | {"tokenize": ["trainer-single", "tokenizers"], "tokenize-large": ["trainer-single"]},
        [ALONE_GOAL],
    ),
    "generation": Suite(
        "Completing a file of prompts", {"generate-batch": ALONE}, [Goal("trainer-single", ["transformers"], 2)]
    ),
    "untuned": Suite(
        "Odd shapes, three ranks and a larger model",
        {name: ["trainer", "fsdp2", "transformers"] for name in ("odd-widths", "one-over-a-tile", "three-ranks")}
        | {"pythia-1.4b": LORA},
        [*FULL_GOALS, LORA_GOAL],
    ),
    "lora": Suite("LoRA", {"pythia-160m": LORA, "smollm2-135m": LORA}, [LORA_GOAL]),
    "experts": Suite(
        "A mixture of 64 experts with 8 active",
        {"experts-64": ["trainer-single", "trainer-dense", *EXPERT_PEERS]},
        [Goal("trainer-single", EXPERT_PEERS, 2), Goal("trainer-single", ["trainer-dense"], 0.75)],
    ),
    "privacy": Suite("Private training", {"private-128": PRIVATE, "private-1024": PRIVATE}, PRIVATE_GOALS),
    "checkpoints": Suite(
        "Training time lost to a checkpoint",
        {name: ["trainer", "fsdp2"] for name in ("checkpoint", "small-checkpoint")},
        [],
    ),
    "gpu": Suite(
        "On a GPU",
        {
            "gpu-gptj-6b": [*TUNED, "trainer-fp8", "transformers"],
            "gpu-gptj-6b-offloaded": ["trainer-single"],
            "gpu-qwen2.5-7b": TUNED,
            "gpu-pythia-1.4b": [*TUNED, "trainer-fp8"],
            "gpu-qwen2.5-0.5b": TUNED,
            "gpu-pythia-160m": TUNED,
            "gpu-llama3-8b": ["trainer-lora", "peft-tuned"],
            "gpu-short-records": ["trainer-single", "trainer-private", "trainer-lora", "trainer-lora-private"],
            "gpu-private": PRIVATE,
        },
        [
            Goal("trainer-private", ["trainer-single"], 0.85),
            Goal("trainer-lora-private", ["trainer-lora"], 0.85),
            Goal("trainer-private", OPACUS, 2.5),
        ],
        rates=(
            Rate("gpu-gptj-6b", "trainer-single", 17_500),
            Rate("gpu-gptj-6b", "trainer-fp8", 26_000),
            Rate("gpu-gptj-6b-offloaded", "trainer-single", 15_500),
            Rate("gpu-qwen2.5-7b", "trainer-single", 14_500),
            Rate("gpu-pythia-1.4b", "trainer-single", 68_000),
            Rate("gpu-qwen2.5-0.5b", "trainer-single", 160_000),
            Rate("gpu-pythia-160m", "trainer-single", 480_000),
            Rate("gpu-llama3-8b", "trainer-lora", 19_000),
        ),
    ),
}


def usual_contenders(case: str) -> list[str]:
    """Those that the suites give a case, else the main ones."""
    named = [name for suite in SUITES.values() for name in suite.cases.get(case, [])]
    return list(dict.fromkeys(named)) or ["trainer", "fsdp2", *ALONE, *LORA]
