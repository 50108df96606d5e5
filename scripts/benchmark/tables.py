"""Turns records into Markdown: the goals and their plot for the manual, and every table for a file of details."""

import itertools
import textwrap
from pathlib import Path

from benchmark.contenders import CONTENDERS
from benchmark.machine import Machine
from benchmark.plot import Verdict, svg
from benchmark.results import Record
from benchmark.suites import Suite

BEGIN, END = "<!-- benchmark: begin -->", "<!-- benchmark: end -->"
ATTENTION_GOAL = 0.75


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def machine_text(machine: Machine) -> str:
    rates = (
        f"{kind} {', '.join(f'{rate / 1e9:,.0f} ({library})' for library, rate in each.items())}"
        for kind, each in machine.gemm_flops.items()
    )
    return f"{machine.name}; {machine.versions}. GEMM in GFLOP/s: {'; '.join(rates)}."


def contender_cells(record: Record, name: str) -> list[str]:
    figures = record.contenders[name]
    if not record.has(name):
        return ["failed", "", "", "", ""]
    ratio, utilisation = record.speedup(CONTENDERS[name].rival or "", name), record.utilisation(name)
    spread = f"{number(min(figures.samples))} to {number(max(figures.samples))} " * (len(figures.samples) > 1)
    return [
        number(figures.median()),
        f"{spread}({len(figures.samples)})",
        f"{ratio.median:.2f}x" if ratio else "",
        f"{utilisation.median:.0%}" if utilisation else "",
        f"{figures.peak_memory_bytes / 2**20:,.0f}" if figures.peak_memory_bytes else "",
    ]


def case_caption(name: str, record: Record) -> str:
    case = record.case
    shape = f"{case.model.family}, {case.model.layers} blocks of width {case.model.width:,}"
    work = {
        "tokenize": f"{case.megabytes:g} MB of Python source",
        "load": f"{shape}, to the first token",
        "generate": f"{shape}, {case.sequence} new tokens",
        "prompts": f"{shape}, {case.batch} prompts of uneven length, {case.new_tokens()} new tokens each",
        "export": shape,
        "eval": f"{shape}, {2 * case.batch} sequences of {case.sequence:,}",
    }.get(case.task, f"{shape}, {case.batch} x {case.sequence:,} tokens a step, {case.precision}")
    runs = len({figures.run for figures in record.contenders.values()})
    notes = " with bf16 state" * case.bf16_state + f"; timed in {runs} separate runs" * (runs > 1)
    return f"`{name}`: {work}{notes}."


def length_table(records: list[Record]) -> str:
    """Steps of equally many tokens differ only in attention's work, and in the memory of a micro-batch."""
    rows = []
    timed = [(record, record.contenders["trainer-single"]) for record in records if record.has("trainer-single")]
    for (before, earlier), (record, figures) in itertools.pairwise(timed):
        memory = (figures.peak_memory_bytes - earlier.peak_memory_bytes) / (record.case.sequence - before.case.sequence)
        seconds = 1 / figures.median() - 1 / timed[0][1].median()
        flops = record.case.attention_flops_per_token() - timed[0][0].case.attention_flops_per_token()
        limit = record.machine.best_flops(record.case.precision)
        rate = f"{flops / seconds / limit:.0%}" if limit and seconds > 0 else ""
        rows.append([f"{record.case.sequence:,}", f"{memory / 1024:,.0f}", rate])
    attention = f"Attention, of the GEMM rate (goal {ATTENTION_GOAL:.0%}), by difference from the shortest"
    return table(["Sequence", "KiB for each token more", attention], rows) if rows else ""


def records_of(suite: Suite, records: dict[str, Record]) -> dict[str, Record]:
    """What has been timed of a suite."""
    chosen = {}
    for name, wanted in suite.cases.items():
        record = records.get(name)
        if record and (timed := {each: record.contenders[each] for each in wanted if each in record.contenders}):
            chosen[name] = Record(record.case, record.machine, timed)
    return chosen


def suite_text(suite: Suite, records: dict[str, Record]) -> list[str]:
    chosen = records_of(suite, records)
    parts = [f"### {suite.title}"] if chosen else []
    for name, record in chosen.items():
        heading = ["Contender", "Ranks", record.case.unit(), "Range (samples)", "Trainer's lead", "Utilisation", "MiB"]
        rows = [
            [CONTENDERS[each].title, str(figures.ranks), *contender_cells(record, each)]
            for each, figures in record.contenders.items()
        ]
        parts += [case_caption(name, record), table(heading, rows)]
    return [*parts, length_table(list(chosen.values()))] if suite.by_length else parts


def verdicts_of(suites: list[Suite], records: dict[str, Record]) -> list[Verdict]:
    verdicts = []
    for suite in suites:
        for name, record in records_of(suite, records).items():
            judged = [(rate.ours, record.judge_rate(rate), 1.0) for rate in suite.rates if rate.case == name]
            judged += [(goal.ours, record.judge(goal), goal.least) for goal in suite.goals]
            verdicts += [Verdict(name, CONTENDERS[ours].title, *each, least) for ours, each, least in judged if each]
    return verdicts


def goal_table(verdicts: list[Verdict]) -> str:
    rows = [
        [f"`{each.case}`", each.ours, each.other, f"{each.ratio.median:.2f}x"]
        + [f"{each.ratio.low:.2f} to {each.ratio.high:.2f}", f"{each.least:g}x", "met" if each.met() else "**short**"]
        for each in verdicts
    ]
    return table(["Case", "Set-up", "Against", "Speed", "Range", "Goal", "Result"], rows) if rows else ""


def machine_lines(suites: list[Suite], records: dict[str, Record]) -> list[str]:
    shown = [record.machine for suite in suites for record in records_of(suite, records).values()]
    return [textwrap.fill(line, 120) for line in dict.fromkeys(map(machine_text, shown))]


def paragraphs(parts: list[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown(suites: list[Suite], records: dict[str, Record]) -> str:
    """The goals, then a table for each case."""
    cases = [part for suite in suites for part in suite_text(suite, records)]
    goals = goal_table(verdicts_of(suites, records))
    return paragraphs([goals, *cases, "### Machines", *machine_lines(suites, records)])


def around_markers(page: Path) -> tuple[str, str]:
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}, between which the results go")
    return before + begin, end + after


def write_page(page: Path, suites: list[Suite], records: dict[str, Record]) -> None:
    """Replaces what stands between the markers with the goals and the machines, and puts the plot beside the page."""
    before, after = around_markers(page)
    plot = page.with_suffix(".svg")
    verdicts = verdicts_of(suites, records)
    plot.write_text(svg(verdicts))
    parts = [f"![The goal table as a plot]({plot.name})", goal_table(verdicts), *machine_lines(suites, records)]
    page.write_text(f"{before}\n\n{paragraphs(parts)}\n{after}")
