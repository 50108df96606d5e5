"""Starts one contender on one case, in processes of its own, and reads back what it measured."""

import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.cases import CASES, CLIP_NORM, CONTENDERS, LEARNING_RATE, LORA_ALPHA, LORA_RANK


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    name: str
    devices: int
    gemm_flops: float  # of one GPU, or of all cores
    versions: str


@dataclass(frozen=True)
class Job:
    case: str
    inputs: Path
    ranks: int  # of the sharded contenders
    warmup: int
    samples: int

    def steps(self) -> int:
        """Enough for `samples` timed steps, or for as many checkpoints, each with the steps that follow it."""
        every = CASES[self.case].save_every
        return every * (self.samples + 1) if every else self.warmup + self.samples

    def ranks_of(self, contender: str) -> int:
        return self.ranks if CONTENDERS[contender].sharded else 1


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # of each step after the warm-up, or lost to each checkpoint
    peak_memory_bytes: int  # the largest rank's


def core_shares(parts: int) -> list[list[int]]:
    """Deals out this process's physical cores, naming each by one of its hardware threads."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    cores = list(by_core.values())
    each = max(1, len(cores) // parts)
    return [[cores[(part * each + i) % len(cores)] for i in range(each)] for part in range(parts)]


def bound_python(cores: list[int], module: str, *arguments: object) -> list[str]:
    settings = [f"OMP_NUM_THREADS={len(cores)}", f"MKL_NUM_THREADS={len(cores)}", "GLOO_SOCKET_IFNAME=lo"]
    binding = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    return ["env", *settings, *binding, sys.executable, "-m", f"benchmark.{module}", *map(str, arguments)]


def run_together(commands: list[list[str]], log: Path) -> None:
    """Waits for all of them. If one fails the others are ended, since they would wait for it."""
    processes: list[subprocess.Popen[bytes]] = []
    with log.open("w") as file:
        try:
            for command in commands:
                processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file))
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                time.sleep(0.1)
        except OSError as error:
            raise RunFailed(str(error)) from error
        finally:
            for process in processes:
                process.terminate()
                process.wait()
    if any(statuses):
        raise RunFailed(f"exit status {next(filter(None, statuses))}\n{log.read_text(errors='replace')[-2000:]}")


def measure_machine(device: str) -> Machine:
    done = subprocess.run(bound_python(core_shares(1)[0], "gemm", device), stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return Machine(**json.loads(done.stdout))


def write_inputs(job: Job) -> None:
    """The model's config and the tokens, which every contender reads."""
    case = CASES[job.case]
    (job.inputs / "model").mkdir(parents=True)
    (job.inputs / "model/config.json").write_text(json.dumps(case.model_config()))
    draw = random.Random(0)
    rows = (draw.choices(range(case.vocabulary), k=case.sequence) for _ in range(case.batch * job.steps()))
    (job.inputs / "train.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def check_losses(losses: list[float]) -> None:
    if not all(isinstance(loss, int | float) and math.isfinite(loss) for loss in losses):
        raise RunFailed(f"the losses are {losses}, so the timing means nothing")


def run_peer(job: Job, contender: str, output: Path) -> Timing:
    ranks = job.ranks_of(contender)
    warmup = 1 if CASES[job.case].save_every else job.warmup
    arguments = (job.case, contender, job.inputs, output, warmup + job.samples)
    commands = [bound_python(cores, "peer", *arguments, rank, ranks) for rank, cores in enumerate(core_shares(ranks))]
    run_together(commands, output / "log")
    results = [json.loads((output / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    check_losses([loss for result in results for loss in result["losses"]])
    return Timing(results[0]["seconds"][warmup:], max(result["peak_memory_bytes"] for result in results))


def trainer_config(job: Job, contender: str, output: Path, save_every: int) -> dict[str, object]:
    case = CASES[job.case]
    data = {"train": str(job.inputs / "train.jsonl"), "cache": str(job.inputs / "tokens")}
    train = {"steps": job.steps(), "batch_size": case.batch, "clip_norm": CLIP_NORM}
    optimizer = {"name": "adamw", "lr": LEARNING_RATE, "schedule": "constant"}
    lora = {"rank": LORA_RANK, "alpha": LORA_ALPHA, "targets": "all-linear"}
    return {
        "output": str(output),
        "device": case.device,
        "model": {"path": str(job.inputs / "model"), "init": "random"},
        "data": {**data, "sequence_length": case.sequence, "append_eos": False, "shuffle": False},
        "train": {**train, "precision": "bf16" if case.device == "cuda" else "fp32"},
        "optimizer": {**optimizer, **({"state": "bf16"} if case.bf16_state else {})},
        "parallel": {"sharding": "zero3" if CONTENDERS[contender].sharded else "none"},
        "checkpoint": {"every": save_every or "never"},
        **({"lora": lora} if CONTENDERS[contender].lora else {}),
    }


def trainer_metrics(job: Job, contender: str, output: Path, save_every: int, settings: list[str]) -> list[Any]:
    config = output.with_suffix(".yaml")
    config.write_text(json.dumps(trainer_config(job, contender, output, save_every), indent=2))
    command = [os.environ.get("TRAINER_PROGRAM", "trainer"), "launch", "--config", str(config)]
    command += ["--ranks", str(job.ranks_of(contender)), *(word for item in settings for word in ("--set", item))]
    run_together([command], output.with_suffix(".log"))
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if "step_seconds" in row]
    tokens = CASES[job.case].batch * CASES[job.case].sequence
    if [row["tokens"] for row in rows] != [tokens] * job.steps():
        raise RunFailed(f"expected {job.steps()} steps of {tokens} tokens, not {[row['tokens'] for row in rows]}")
    check_losses([row["loss"] for row in rows])
    return rows


def run_trainer(job: Job, contender: str, output: Path, settings: list[str]) -> Timing:
    rows = trainer_metrics(job, contender, output / "plain", 0, settings)
    seconds = [row["step_seconds"] for row in rows[job.warmup :]]
    if every := CASES[job.case].save_every:
        # A save in the background slows the steps after it, so all steps up to the next save count.
        usual = every * statistics.median(seconds)
        rows = trainer_metrics(job, contender, output / "saving", every, settings)
        periods = (rows[first : first + every] for first in range(every, len(rows), every))
        seconds = [sum(row["step_seconds"] for row in period) - usual for period in periods]
    return Timing(seconds, max(row["peak_memory_bytes"] for row in rows))
