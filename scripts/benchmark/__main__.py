"""Times the trainer beside Transformers, FSDP2 and PEFT, on the same model, tokens, precision and optimizer."""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmark.cases import CASES, CONTENDERS, DEFAULT_CASES, DEFAULT_CONTENDERS
from benchmark.runs import Job, Machine, RunFailed, measure_machine, run_peer, run_trainer, write_inputs
from benchmark.tables import Figures, add_ratios, add_timing, markdown


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark.sh", description=__doc__)
    add = parser.add_argument
    add("--case", nargs="+", action="extend", choices=CASES, help=f"default: {' '.join(DEFAULT_CASES)}")
    add("--contender", nargs="+", action="extend", choices=CONTENDERS, help="default: all but compiled")
    add("--ranks", type=positive, help="of the sharded contenders; default: 2 on the CPU, else one a GPU")
    add("--rounds", type=positive, default=2, help="how often each contender is started; default: 2")
    add("--warmup", type=positive, help="steps of a round that are not timed; default: 1 on the CPU, 3 on a GPU")
    add("--steps", type=positive, help="steps or checkpoints timed in a round; default: 2, or 10 steps on a GPU")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for the trainer")
    add("--scratch", type=Path, help="an existing folder for checkpoints and exports; default: the temporary folder")
    add("--json", action="store_true", help="print one JSON object instead of tables")
    options = parser.parse_args()
    if options.scratch and not options.scratch.is_dir():
        parser.error(f"--scratch {options.scratch} is not a folder")
    return options


def make_job(name: str, machine: Machine, inputs: Path, options: argparse.Namespace) -> Job:
    case = CASES[name]
    on_gpu = case.device == "cuda"
    ranks = options.ranks or (machine.devices if on_gpu else 2)
    if case.batch % ranks != 0:
        sys.exit(f"{name} has {case.batch} sequences a step, which {ranks} ranks do not divide; choose other --ranks")
    samples = options.steps or (10 if on_gpu and not case.save_every else 2)
    return Job(name, inputs, ranks, options.warmup or (3 if on_gpu else 1), samples)


def run_case(job: Job, machine: Machine, options: argparse.Namespace) -> dict[str, Figures]:
    names = options.contender or DEFAULT_CONTENDERS
    if CASES[job.case].save_every:
        names = [name for name in names if CONTENDERS[name].sharded]
    results = {name: Figures(job.ranks_of(name)) for name in names}
    write_inputs(job)
    for turn in range(options.rounds):
        # Every other round runs backwards, so that a machine that drifts favours nobody.
        for name in list(results)[:: -1 if turn % 2 else 1]:
            if results[name].error:
                continue
            print(f"{job.case}, round {turn + 1} of {options.rounds}: {name}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=job.inputs) as output:
                try:
                    if CONTENDERS[name].rival:
                        timing = run_peer(job, name, Path(output))
                    else:
                        timing = run_trainer(job, name, Path(output), options.set)
                    add_timing(results[name], timing, job, name, machine)
                except RunFailed as failure:
                    results[name].error = str(failure)
                    print(f"{name} failed: {failure}", file=sys.stderr)
    add_ratios(results)
    return results


def main() -> int:
    options = parse_options()
    report, failed = {}, False
    for name in dict.fromkeys(options.case or DEFAULT_CASES):
        machine = measure_machine(CASES[name].device)
        with tempfile.TemporaryDirectory(prefix="trainer-benchmark-", dir=options.scratch) as inputs:
            results = run_case(make_job(name, machine, Path(inputs).resolve(), options), machine, options)
        failed |= any(figures.error for figures in results.values())
        report[name] = {
            "case": asdict(CASES[name]),
            "machine": asdict(machine),
            "unit": "seconds_per_checkpoint" if CASES[name].save_every else "tokens_per_second",
            "contenders": {contender: asdict(figures) for contender, figures in results.items()},
        }
        if not options.json:
            print(markdown(name, machine, results), flush=True)
    if options.json:
        print(json.dumps(report, indent=2))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
