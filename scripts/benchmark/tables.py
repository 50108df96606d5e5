"""Turns timings into figures, and figures into Markdown."""

import statistics
from dataclasses import dataclass, field

from benchmark.cases import CASES, CONTENDERS
from benchmark.runs import Job, Machine, Timing

FORMULA = (
    "Utilisation counts 6 x GEMM parameters (4 x under LoRA) + 6 x layers x sequence x width FLOPs a token, "
    "against the GEMM rate above."
)


@dataclass
class Figures:
    """One contender's results, in tokens a second or in seconds lost to a checkpoint."""

    ranks: int
    samples: list[float] = field(default_factory=list)
    median: float | None = None
    peak_memory_bytes: int = 0
    utilisation: float | None = None
    trainer_ratio: float | None = None  # for a peer: the trainer's median over this one
    error: str | None = None


def add_timing(figures: Figures, timing: Timing, job: Job, contender: str, machine: Machine) -> None:
    case = CASES[job.case]
    tokens = case.batch * case.sequence
    figures.samples += timing.seconds if case.save_every else [tokens / seconds for seconds in timing.seconds]
    figures.median = statistics.median(figures.samples)
    figures.peak_memory_bytes = max(figures.peak_memory_bytes, timing.peak_memory_bytes)
    if not case.save_every:
        limit = machine.gemm_flops * (figures.ranks if case.device == "cuda" else 1)
        figures.utilisation = figures.median * case.flops_per_token(CONTENDERS[contender].lora) / limit


def add_ratios(results: dict[str, Figures]) -> None:
    for name, figures in results.items():
        rival = results.get(CONTENDERS[name].rival or "")
        if rival and rival.median is not None and figures.median and not (rival.error or figures.error):
            figures.trainer_ratio = rival.median / figures.median


def markdown(name: str, machine: Machine, results: dict[str, Figures]) -> str:
    case = CASES[name]
    unit, style = ("Seconds lost to a checkpoint", ".3f") if case.save_every else ("Tokens/s", ",.1f")
    memory = "Peak device MiB" if case.device == "cuda" else "Peak resident MiB"
    rows = [["Contender", "Ranks", unit, "Range (samples)", "Trainer / this", "Utilisation", memory], ["---"] * 7]
    for contender, figures in results.items():
        cells = ["failed", "", "", "", ""]
        if not figures.error:
            cells = [
                f"{figures.median:{style}}",
                f"{min(figures.samples):{style}} to {max(figures.samples):{style}} ({len(figures.samples)})",
                "" if figures.trainer_ratio is None else f"{figures.trainer_ratio:.2f}x",
                "" if figures.utilisation is None else f"{figures.utilisation:.0%}",
                f"{figures.peak_memory_bytes / 2**20:,.0f}",
            ]
        rows.append([CONTENDERS[contender].title, str(figures.ranks), *cells])
    precision = "fp32" if case.device == "cpu" else "bf16 with bf16 state" if case.bf16_state else "bf16"
    heading = f"## {name}: {case.batch} sequences of {case.sequence} tokens a step, {precision}"
    setting = f"{machine.name}; GEMM at {machine.gemm_flops / 1e9:,.0f} GFLOP/s; {machine.versions}."
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([heading, setting, table, *([] if case.save_every else [FORMULA])]) + "\n"
