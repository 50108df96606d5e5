"""Figures, what follows from them, and the file that keeps them from one run to the next."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmark.cases import Case
from benchmark.contenders import CONTENDERS
from benchmark.inputs import batches, targets_of, tokens_of
from benchmark.jobs import Job, Timing
from benchmark.machine import Machine
from benchmark.suites import Goal, Rate


@dataclass
class Figures:
    """One contender's results on one case, in the case's unit."""

    ranks: int
    run: str  # when the benchmark was started
    samples: list[float] = field(default_factory=list)
    peak_memory_bytes: int = 0
    answer: float | None = None
    error: str | None = None

    def median(self) -> float:
        return statistics.median(self.samples)

    def add(self, job: Job, timing: Timing) -> None:
        if job.case.task == "train":
            counts = map(targets_of if job.case.uneven else tokens_of, batches(job)[job.warmup :][: job.samples])
            self.samples += [count / seconds for count, seconds in zip(counts, timing.seconds, strict=True)]
        elif job.case.task == "tokenize":
            self.samples += [job.case.megabytes / seconds for seconds in timing.seconds]
        else:
            self.samples += timing.seconds
        self.peak_memory_bytes = max(self.peak_memory_bytes, timing.peak_memory_bytes)
        self.answer = timing.answer if job.case.shared_weights else None


@dataclass(frozen=True)
class Ratio:
    """How many times as fast: by the medians, and by the least and the most favourable pair of samples."""

    median: float
    low: float
    high: float


@dataclass
class Record:
    case: Case
    machine: Machine
    contenders: dict[str, Figures] = field(default_factory=dict)

    def fault(self, name: str) -> str | None:
        """Why a contender's figures do not count. One whose answer is not the trainer's did another job."""
        answers = {key: each.answer for key, each in self.contenders.items() if each.answer and not each.error}
        if name not in answers:
            return self.contenders[name].error
        narrow = {key: self.case.precision != "fp32" or bool(CONTENDERS[key].precision) for key in answers}
        reference = min(answers, key=lambda key: (narrow[key], bool(CONTENDERS[key].rival)))
        tolerance = 0 if isinstance(answers[reference], int) else 5e-3 if narrow[name] else 2e-5
        if math.isclose(answers[name], answers[reference], rel_tol=tolerance):
            return None
        return f"its answer is {answers[name]}, but that of {reference} is {answers[reference]}"

    def has(self, name: str) -> bool:
        return name in self.contenders and not self.fault(name)

    def speedup(self, ours: str, other: str) -> Ratio | None:
        if not (self.has(ours) and self.has(other)):
            return None
        above, below = self.contenders[ours], self.contenders[other]
        if self.case.unit() == "seconds":
            above, below = below, above
        if min(above.samples + below.samples) <= 0:  # A checkpoint's cost is a difference, which noise can outweigh.
            return None
        low, high = min(above.samples) / max(below.samples), max(above.samples) / min(below.samples)
        return Ratio(above.median() / below.median(), low, high)

    def utilisation(self, name: str) -> Ratio | None:
        contender, case = CONTENDERS[name], self.case
        limit = self.machine.best_flops("fp32" if contender.masked else contender.precision or case.precision)
        if not (limit and self.has(name)) or case.task != "train" or case.uneven:
            return None
        figures = self.contenders[name]
        scale = case.flops_per_token(contender.lora) / limit / (figures.ranks if case.device == "cuda" else 1)
        return Ratio(scale * figures.median(), scale * min(figures.samples), scale * max(figures.samples))

    def judge(self, goal: Goal) -> tuple[str, Ratio] | None:
        """The hardest of the goal's comparisons that were timed: with what, and how it came out."""
        ratios = {CONTENDERS[other].title: self.speedup(goal.ours, other) for other in goal.others}
        ratios = ratios or {"the GEMM rate": self.utilisation(goal.ours)}
        timed = [(title, ratio) for title, ratio in ratios.items() if ratio]
        return min(timed, key=lambda each: each[1].median, default=None)

    def judge_rate(self, rate: Rate) -> tuple[str, Ratio] | None:
        """Only on the GPU that the rate was set for."""
        if "H100" not in self.machine.name or not self.has(rate.ours):
            return None
        figures, goal = self.contenders[rate.ours], rate.tokens_per_second
        ratio = Ratio(figures.median() / goal, min(figures.samples) / goal, max(figures.samples) / goal)
        return f"{goal:,} tokens/s", ratio

    def as_json(self) -> dict[str, object]:
        contenders = {}
        for name, figures in self.contenders.items():
            ratio, utilisation = self.speedup(CONTENDERS[name].rival or "", name), self.utilisation(name)
            derived = {"median": figures.median() if self.has(name) else None}
            derived["utilisation"] = utilisation.median if utilisation else None
            derived["trainer_ratio"] = ratio.median if ratio else None
            contenders[name] = asdict(figures) | derived | {"fault": self.fault(name)}
        facts = {"case": asdict(self.case), "machine": asdict(self.machine), "unit": self.case.unit()}
        return {**facts, "contenders": contenders}


def save(records: dict[str, Record], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({name: record.as_json() for name, record in records.items()}, indent=1))
    partial.replace(path)


def load(path: Path, cases: dict[str, Case]) -> dict[str, Record]:
    """The stored records whose cases are still defined as they were."""
    records = {}
    for name, stored in json.loads(path.read_text()).items() if path.exists() else ():
        if name in cases and stored["case"] == json.loads(json.dumps(asdict(cases[name]))):
            records[name] = Record(cases[name], Machine(**stored["machine"]))
            for contender in filter(CONTENDERS.__contains__, stored["contenders"]):
                values = stored["contenders"][contender]
                records[name].contenders[contender] = Figures(**{key: values[key] for key in Figures.__annotations__})
    return records
