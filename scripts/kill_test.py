#!/usr/bin/env python3
"""Kills random ranks with SIGKILL at random moments, and checks that every rerun ends as an unbroken run does.

It needs `source scripts/env.sh`. Each run is killed up to six times and then left to finish.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

STEPS = 40


def descendants(process: int) -> list[int]:
    found = []
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                found += [child, *descendants(child)]
    return found


def ranks_of(launcher: int) -> list[int]:
    found = []
    for process in descendants(launcher):
        with contextlib.suppress(OSError):
            if b"OMPI_COMM_WORLD_RANK=" in Path(f"/proc/{process}/environ").read_bytes():
                found.append(process)
    return found


def write_inputs(folder: Path, draw: random.Random) -> None:
    (folder / "train.jsonl").write_text(json.dumps({"input_ids": draw.choices(range(100), k=900)}) + "\n")
    config = {
        "output": "run",
        "device": "cpu",
        "model": {"family": "gptj", "layers": 2, "hidden": 32, "heads": 2, "vocabulary": 100, "dropout": 0.1},
        "data": {"train": "train.jsonl", "validation": 0.1, "sequence_length": 16, "append_eos": False, "cache": "ids"},
        "train": {"steps": STEPS, "batch_size": 6, "eval_every": 5, "precision": "bf16"},
        "optimizer": {"lr": 0.01},
        "parallel": {"sharding": "zero3"},
        "checkpoint": {"every": 3},
    }
    (folder / "config.yaml").write_text(json.dumps(config))


@dataclass
class Job:
    command: list[str]
    folder: Path
    leftovers: set[str] = field(default_factory=set)

    def start(self) -> subprocess.Popen[bytes]:
        self.leftovers = self.half_written()
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen(self.command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def steps_logged(self) -> int:
        path = self.folder / "run/metrics.jsonl"
        return path.read_text().count('"loss"') if path.exists() else 0

    def half_written(self) -> set[str]:
        """Hidden folders: those of checkpoints begin with "step", and the model's with "model"."""
        run = self.folder / "run"
        return {path.name[1:] for folder in (run, run / "checkpoints") for path in folder.glob(".*.partial")}

    def is_writing(self, what: str) -> bool:
        return any(name.startswith(what) for name in self.half_written() - self.leftovers)

    def take_result(self) -> object:
        """The weights, the metrics without their timings, and what else the folder holds, which is then removed."""
        run = self.folder / "run"
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        result = (
            (run / "model/model.safetensors").read_bytes(),
            [[row.get(key) for key in ("step", "loss", "grad_norm", "lr", "eval_loss")] for row in rows],
            sorted(path for path in run.rglob("*") if path.parent.name != "tensorboard"),  # each start adds a file
        )
        shutil.rmtree(run)
        return result


def choose_moment(job: Job, draw: random.Random) -> Callable[[], bool]:
    done = min(job.steps_logged(), STEPS)
    step, deadline = draw.randint(done, STEPS), time.monotonic() + draw.uniform(0, 1)

    def has_reached_step() -> bool:
        return "Steps:" in job.log() and job.steps_logged() >= step

    moments = [
        lambda: time.monotonic() > deadline,
        has_reached_step,
        lambda: has_reached_step() and job.is_writing("step"),
        lambda: job.is_writing("model"),
    ]
    return draw.choices(moments, weights=[2, 3, 3, 2])[0]


def kill_a_rank(job: Job, process: subprocess.Popen[bytes], draw: random.Random) -> bool:
    """Whether one was killed before the job ended."""
    has_come, which = choose_moment(job, draw), draw.random()
    while process.poll() is None:
        if has_come() and (ranks := ranks_of(process.pid)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(ranks[int(which * len(ranks))], signal.SIGKILL)
                return True
        time.sleep(0.001)
    return False


def finish_despite_kills(job: Job, kills: int, draw: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter(runs=1)
    while True:
        process = job.start()
        killed = counts["kills"] < kills and kill_a_rank(job, process, draw)
        status = process.wait(timeout=120)
        if "damaged" in job.log() or (status != 0 and not killed):
            sys.exit(f"a run ended with status {status}:\n{job.log()}")
        if status == 0:
            return counts
        counts.update(kills=1, saves=job.is_writing("step"), exports=job.is_writing("model"))


def run_with_kills(job: Job, kills: int, draw: random.Random) -> Counter[str]:
    finish_despite_kills(job, 0, draw)
    expected = job.take_result()
    counts: Counter[str] = Counter()
    while counts["kills"] < kills:
        counts += finish_despite_kills(job, min(draw.randint(1, 6), kills - counts["kills"]), draw)
        if job.take_result() != expected:
            sys.exit(f"after {counts['kills']} kills, a run ended unlike the unbroken one:\n{job.log()}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainer", default="trainer", help="the program; default: the one on PATH")
    parser.add_argument("--scratch", help="a folder on the file system to test; default: the temporary folder")
    options = parser.parse_args()
    trainer = shutil.which(options.trainer) or parser.error(f"there is no {options.trainer}; source scripts/env.sh")
    command = [os.path.abspath(trainer), "launch", "--config", "config.yaml", "--ranks", str(options.ranks)]
    draw = random.Random(options.seed)
    with tempfile.TemporaryDirectory(prefix="trainer-kill-", dir=options.scratch) as folder:
        write_inputs(Path(folder), draw)
        counts = run_with_kills(Job(command, Path(folder)), options.kills, draw)
    print(
        f"{counts['kills']} kills, of which {counts['saves']} left half a checkpoint and {counts['exports']} half a "
        f"model. All {counts['runs']} runs ended with the unbroken run's weights and metrics."
    )


if __name__ == "__main__":
    main()
