"""Runs the trainer on a set of jobs and layouts, and prints what `trainer plan` said beside what was measured.

Usage: python scripts/benchmark/layouts.py SET... with the trainer on PATH (source scripts/env.sh).
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

MEBIBYTE = 1 << 20
GPTJ = {"family": "gptj", "layers": 6, "hidden": 1024, "heads": 4, "vocabulary": 50400, "context": 2048}
PYTHIA = {"family": "neox", "layers": 12, "hidden": 768, "heads": 12, "vocabulary": 50304, "context": 2048}
PYTHIA_LARGE = PYTHIA | {"layers": 24, "hidden": 2048, "heads": 16}
GPT2 = {"family": "gpt2", "layers": 12, "hidden": 768, "heads": 12, "vocabulary": 50257, "context": 1024}
SMOL = {"family": "llama", "layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "mlp": 1536, "vocabulary": 49152}
NARROW = {"family": "gptj", "layers": 24, "hidden": 256, "heads": 4, "vocabulary": 512, "context": 2048}
BLOCKS = {"family": "gptj", "layers": 8, "hidden": 512, "heads": 4, "vocabulary": 512, "context": 2048}
LONG = {"family": "llama", "layers": 6, "hidden": 256, "heads": 4, "kv_heads": 2, "vocabulary": 512, "context": 16384}
DISK = "memory.offload_path=OFFLOAD"


@dataclass(frozen=True)
class Job:
    title: str
    model: dict[str, Any]
    sequence: int
    batch: int
    ranks: int = 1
    settings: list[str] = field(default_factory=list)
    steps: int = 2

    def but(self, title: str, *settings: str, ranks: int | None = None) -> "Job":
        return replace(self, title=title, settings=[*self.settings, *settings], ranks=ranks or self.ranks)


def memory_set() -> list[Job]:
    gptj = Job("gptj-178m", GPTJ, 256, 2, steps=1)
    return [
        gptj,
        gptj.but("gptj-178m, ZeRO-3", "parallel.sharding=zero3", ranks=2),
        gptj.but("gptj-178m, tensor 2", "parallel.tensor=2", ranks=2),
        gptj.but("gptj-178m, pipeline 2", "parallel.pipeline=2", ranks=2),
        gptj.but("gptj-178m, optimizer on disk", DISK, "memory.offload=optimizer"),
        gptj.but("gptj-178m, all on disk", DISK, "memory.offload=all", "memory.recompute=full"),
        Job("gptj-178m, LoRA", GPTJ, 1024, 1, settings=["lora={}"], steps=1),
        Job("pythia-160m, bf16, ZeRO-2", PYTHIA, 512, 2, 2, ["train.precision=bf16", "parallel.sharding=zero2"], 1),
        Job("gpt2, light", GPT2, 1024, 1, settings=["memory.recompute=light"], steps=1),
        Job("SmolLM2-135M, ZeRO-1", SMOL | {"tied": True}, 128, 2, 2, ["parallel.sharding=zero1"], 1),
        Job("24 narrow blocks", NARROW, 2048, 2, settings=["train.micro_batch_size=2"], steps=1),
    ]


def peak_set() -> list[Job]:
    sharded = Job("gptj-178m at 2048, ZeRO-3", GPTJ, 2048, 2, 2, ["parallel.sharding=zero3"], steps=1)
    return [sharded.but(f"{sharded.title}, recompute {how}", f"memory.recompute={how}") for how in ("none", "full")]


def activation_set() -> list[Job]:
    whole = Job("tensor 1", NARROW, 512, 8, settings=["train.micro_batch_size=8", "memory.recompute=none"], steps=1)
    return [whole] + [whole.but(f"tensor {degree}", f"parallel.tensor={degree}", ranks=degree) for degree in (2, 4)]


def parallel_set() -> list[Job]:
    data = Job("data-parallel", BLOCKS, 512, 8, 2, ["train.micro_batch_size=1", "memory.recompute=none"], 6)
    return [
        data.but("data-parallel, ZeRO-1", "parallel.sharding=zero1"),
        data.but("data-parallel, ZeRO-3", "parallel.sharding=zero3"),
        data.but("tensor 2", "parallel.tensor=2"),
        data.but("pipeline 2, zb-h1", "parallel.pipeline=2", "parallel.schedule=zb-h1"),
        data.but("pipeline 2, 1f1b", "parallel.pipeline=2", "parallel.schedule=1f1b"),
        data.but("ZeRO-1, recompute full", "parallel.sharding=zero1", "memory.recompute=full"),
    ]


def context_set() -> list[Job]:
    whole = Job("context 1", LONG, 16384, 1, settings=["memory.recompute=none"], steps=1)
    split = [whole.but(f"context {degree}", f"parallel.context={degree}", ranks=degree) for degree in (2, 4)]
    return [whole, *split, split[-1].but("context 4, wider MLP", "model.mlp=2048")]


def context_speed_set() -> list[Job]:
    settings = ["memory.recompute=none", "parallel.sharding=zero1"]
    data = Job("data-parallel", LONG | {"layers": 2}, 16384, 2, 2, settings, steps=3)
    return [data, data.but("context 2", "parallel.context=2")]


def chunk_set() -> list[Job]:
    settings = [DISK, "memory.offload=all", "memory.recompute=full"]
    chunked = Job("chunked MLP", LONG | {"layers": 4, "mlp": 1024}, 16384, 1, settings=settings, steps=1)
    return [chunked.but("whole MLP", "memory.mlp_chunk=0"), chunked]


def offload_set() -> list[Job]:
    settings = ["memory.recompute=full", "train.micro_batch_size=2", "memory.wave=4"]
    resident = Job("resident", BLOCKS | {"layers": 6, "hidden": 768}, 1024, 8, settings=settings, steps=3)
    return [resident] + [
        resident.but(f"{what} on disk", DISK, f"memory.offload={what}") for what in ("optimizer", "all")
    ]


SETS = {
    "memory": memory_set(),
    "peak": peak_set(),
    "activations": activation_set(),
    "parallel": parallel_set(),
    "context": context_set(),
    "context-speed": context_speed_set(),
    "chunks": chunk_set(),
    "offload": offload_set(),
    "beyond-memory": [Job("Pythia-1.4B under 7 GiB", PYTHIA_LARGE, 128, 2, settings=[DISK, "memory.limit=7GiB"])],
}


def write_config(job: Job, folder: Path) -> list[str]:
    """Returns the arguments that name the job."""
    draw = random.Random(0)
    ids = draw.choices(range(job.model["vocabulary"]), k=job.sequence * job.batch * job.steps)
    (folder / "train.jsonl").write_text(json.dumps({"input_ids": ids}))
    config = {
        "output": str(folder / "run"),
        "model": job.model,
        "data": {"train": str(folder / "train.jsonl"), "sequence_length": job.sequence, "cache": str(folder)},
        "train": {"steps": job.steps, "batch_size": job.batch},
        "checkpoint": {"every": "never"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    settings = (setting.replace("OFFLOAD", str(folder)) for setting in job.settings)
    return ["--config", str(folder / "config.yaml"), "--ranks", str(job.ranks), *(f"--set={s}" for s in settings)]


def measure(job: Job, folder: Path) -> str:
    arguments = write_config(job, folder)
    plan = json.loads(subprocess.check_output(["trainer", "plan", "--json", *arguments]))
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(["trainer", "launch", *arguments], stderr=log)
        # The largest resident set of any rank over its whole life, loading and export included.
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit((folder / "log").read_text())
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(row["tokens_per_second"] for row in rows[1:] or rows)
    planned, measured = plan["peak_memory_bytes"] / MEBIBYTE, usage.ru_maxrss / 1024
    activations = plan["memory_bytes"]["activations"] / MEBIBYTE
    memory = f"{planned:,.0f} | {measured:,.0f} | {planned / measured - 1:+.1%} | {activations:,.0f}"
    return f"| {job.title} | {job.ranks} | {memory} | {plan['estimated_tokens_per_second']:,.0f} | {speed:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", choices=SETS)
    for name in parser.parse_args().sets:
        print(f"\n| {name} | Ranks | Planned MiB | Measured | Margin | Activations | Estimated tokens/s | Measured |")
        print("|---" * 8 + "|")
        for job in SETS[name]:
            with tempfile.TemporaryDirectory(prefix="trainer-layouts-") as folder:
                print(measure(job, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
