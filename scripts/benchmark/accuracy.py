"""Compares the trainer with Transformers and PEFT on real models, on the CPU. docs/accuracy.md has results.

    source scripts/env.sh
    python scripts/benchmark/accuracy.py --train wiki.valid.raw --validation wiki.test.raw --tasks seed_tasks.jsonl

Transformers tokenizes the text itself, so the tokenizers are compared too. The exit status is 1 if a perplexity is off
by more than 0.1% or a greedy text differs, or if a fine-tune in fewer bits ends with a loss that is 1% higher.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
CHECKS = ("fine-tune", "precisions", "outliers", "pretrained", "instructions")
TOLERANCE = 1e-3
PRECISION_TOLERANCE = 0.01
LENGTH = 512
NEW_TOKENS = 40
TASK_SEQUENCES = 12
PROMPT = "The history of the printing press begins"
QUESTION = "Instruction: Name the capital of France.\n\nAnswer:"


def trainer(*arguments: object, ranks: int = 1) -> str:
    as_root = ["--allow-run-as-root"] * (os.geteuid() == 0)
    launcher = ["mpirun", *as_root, "-np", str(ranks)] if ranks > 1 else []
    return subprocess.check_output([*launcher, "trainer", *map(str, arguments)], text=True)


def load(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_tokenizer(name: str | Path) -> Any:
    """As tokenizer.json defines it. Transformers 5's AutoTokenizer drops SmolLM2's splitting of digits."""
    return PreTrainedTokenizerFast.from_pretrained(name)


def perplexity(model: Any, examples: list[tuple[list[int], int]]) -> float:
    """Each example is some ids, and how many of the first are no targets."""
    total = 0.0
    for ids, skipped in examples:
        logits = model(torch.tensor([ids])).logits[0, skipped - 1 : -1]
        total += float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[skipped:]), reduction="sum"))
    return math.exp(total / sum(len(ids) - skipped for ids, skipped in examples))


@dataclass
class Comparison:
    folder: Path
    train: Path
    validation: str
    agrees: bool = True

    def config(self, name: str) -> Path:
        (self.folder / "validation.txt").write_text(self.validation, encoding="utf-8")
        data = {"train": str(self.train), "validation": str(self.folder / "validation.txt"), "append_eos": False}
        config = {
            "output": str(self.folder / name.replace("/", "-")),
            "device": "cpu",
            "model": {"path": name},
            "data": data | {"sequence_length": LENGTH, "cache": str(self.folder)},
            "train": {"steps": 16, "batch_size": 4},
            "optimizer": {"lr": 5e-5, "warmup": 2},
            "parallel": {"sharding": "zero3"},
            "checkpoint": {"every": "never"},
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))
        return self.folder / "config.yaml"

    def report(self, label: str, evaluation: str, theirs: float) -> None:
        ours = json.loads(evaluation)
        difference = abs(ours["perplexity"] / theirs - 1)
        self.agrees &= difference < TOLERANCE
        print(f"{label}: {ours['perplexity']:.4f} against {theirs:.4f} ({difference:.1e}), {ours['tokens']} targets")

    def on_text(self, name: str | Path, config: Path, ranks: int = 1) -> None:
        ids = load_tokenizer(name)(self.validation).input_ids
        theirs = perplexity(load(name), [(ids[at : at + LENGTH], 1) for at in range(0, len(ids), LENGTH)])
        self.report(str(name), trainer("eval", "--config", config, "--model", name, "--json", ranks=ranks), theirs)

    def greedy(self, name: str | Path, model: Any, prompt: str) -> None:
        flags = ("--prompt", prompt, "--max-tokens", NEW_TOKENS, "--device", "cpu", "--json")
        ours = json.loads(trainer("generate", "--model", name, *flags))
        inputs = load_tokenizer(name)(prompt, return_tensors="pt")
        theirs = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist()
        same = ours["prompt_tokens"] + ours["tokens"] == theirs
        self.agrees &= same
        print(f"{name}: {len(ours['tokens'])} greedy tokens, {'the same' if same else 'DIFFERENT'}: {ours['text']!r}")

    def fine_tune(self, name: str) -> None:
        config = self.config(name)
        self.on_text(name, config, ranks=2)
        trainer("--config", config, ranks=2)
        self.on_text(Path(json.loads(config.read_text())["output"]) / "model", config, ranks=2)

    def precisions(self, name: str, steps: int, blocks: int, *choices: tuple[str, str]) -> None:
        """The same fine-tune with each precision and type of optimizer state. The first is the yardstick."""
        config = self.config(name)
        before = json.loads(trainer("eval", "--config", config, "--set=train.precision=bf16", "--json"))
        print(f"{name}: validation {before['loss']:.4f} in bf16 before training")
        losses = []
        for precision, state in choices:
            output = self.folder / f"{Path(name).name}-{precision}-{state}"
            run = {"output": output, "train.steps": steps, "train.batch_size": blocks}
            run |= {"train.precision": precision, "optimizer.state": state}
            trainer("--config", config, *(f"--set={key}={value}" for key, value in run.items()))
            *rows, evaluation = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
            mean = sum(row["loss"] for row in rows) / steps
            losses.append(evaluation["eval_loss"])
            excess = losses[-1] / losses[0] - 1
            self.agrees &= excess < PRECISION_TOLERANCE
            print(f"{precision}, {state} state: training {mean:.4f}, validation {losses[-1]:.4f} ({excess:+.2%})")

    def pretrained(self, name: str) -> None:
        self.on_text(name, self.config(name))
        self.greedy(name, load(name), PROMPT)

    def instructions(self, tasks: Path) -> None:
        """configs/instruct.yaml cut short, with every tenth task that fits a sequence held out."""
        name = "HuggingFaceTB/SmolLM2-135M"
        tokenizer = load_tokenizer(name)
        kept, held_out, examples = [], [], []
        for number, line in enumerate(tasks.read_text(encoding="utf-8").splitlines(keepends=True)):
            task = json.loads(line)
            instance = task["instances"][0]
            prompt = tokenizer(f"Instruction: {task['instruction']}\n{instance['input']}\nAnswer:").input_ids
            ids = [*prompt, *tokenizer(" " + instance["output"]).input_ids, tokenizer.eos_token_id]
            if number % 10 == 0 and len(ids) <= LENGTH:
                held_out.append(line)
                examples.append((ids, len(prompt)))
            else:
                kept.append(line)
        output = self.folder / "instruct"
        flags = ["--config", CONFIGS / "instruct.yaml", "--set=device=cpu", f"--set=output={output}"]
        flags.append(f"--set=data.max_sequences={TASK_SEQUENCES}")
        for key, lines in (("train", kept), ("validation", held_out)):
            (self.folder / f"{key}.jsonl").write_text("".join(lines), encoding="utf-8")
            flags.append(f"--set=data.{key}={self.folder / key}.jsonl")
        model = load(name)
        self.report(f"{name} on tasks", trainer("eval", *flags, "--json"), perplexity(model, examples))
        self.greedy(name, model, QUESTION)
        trainer(*flags)
        model = peft.PeftModel.from_pretrained(model, output / "adapter")
        self.report("its adapter", trainer("eval", *flags, "--json"), perplexity(model, examples))
        self.greedy(output / "adapter", model, QUESTION)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True, help="a text file")
    parser.add_argument("--validation", type=Path, required=True, help="a text file, of which the start is used")
    parser.add_argument("--tasks", type=Path, required=True, help="Self-Instruct's seed_tasks.jsonl")
    parser.add_argument("--lines", type=int, default=150, help="of the validation file")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    arguments = parser.parse_args()
    lines = arguments.validation.read_text(encoding="utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        comparison = Comparison(Path(folder), arguments.train, "".join(lines[: arguments.lines]))
        if "fine-tune" in arguments.checks:
            comparison.fine_tune("EleutherAI/pythia-70m")
        if "precisions" in arguments.checks:
            choices = ("bf16", "fp32"), ("bf16", "bf16"), ("fp8", "fp32"), ("fp8", "bf16")
            comparison.precisions("distilbert/distilgpt2", 20, 2, *choices)
        if "outliers" in arguments.checks:
            comparison.precisions("EleutherAI/pythia-70m", 16, 4, ("fp32", "fp32"), ("bf16", "fp32"), ("fp8", "fp32"))
        if "pretrained" in arguments.checks:
            comparison.pretrained("openai-community/gpt2")
            comparison.pretrained("HuggingFaceTB/SmolLM2-135M")
        if "instructions" in arguments.checks:
            comparison.instructions(arguments.tasks)
    return 0 if comparison.agrees else 1


if __name__ == "__main__":
    sys.exit(main())
