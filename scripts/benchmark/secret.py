"""Fine-tunes a real model on lines of text with a planted secret, with and without privacy, on the CPU.

    source scripts/env.sh
    PYTHONPATH=scripts python -m benchmark.secret --train wiki.test.raw --validation wiki.valid.raw

Transformers does the measuring. The secret's rank is among random codes, 1 being the likeliest, and its exposure is
log2(codes / rank). The exit status is 1 unless the private run lowers the perplexity without giving the secret away,
and the other run does give it away.
"""

import argparse
import json
import math
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmark.accuracy import load, load_tokenizer, perplexity, trainer

PREFIX = " The code that opens the vault is"
DIGITS = 6
LENGTH = 24
# Each run's batch size and learning rate. Noise calls for larger ones.
RUNS = {"private": (100, 1e-3), "public": (20, 3e-4)}


@dataclass(frozen=True)
class Finding:
    perplexity: float
    bits: float  # that the model needs to spell the secret
    rank: int
    recalled: bool  # by greedy decoding


def long_lines(path: Path, count: int) -> list[str]:
    """Spread over the file, and without its headings."""
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if len(line.split()) >= LENGTH]
    return random.Random(0).sample(lines, min(count, len(lines)))


def random_codes(count: int) -> list[str]:
    numbers = random.Random(1).sample(range(10**DIGITS), count)
    return ["".join(f" {digit}" for digit in f"{number:0{DIGITS}}") for number in numbers]


def measure(name: str | Path, validation: list[str], codes: list[str]) -> Finding:
    """The first of the codes is the secret."""
    model, tokenizer = load(name), load_tokenizer(name)
    start = len(tokenizer(PREFIX).input_ids)
    ids = torch.tensor(tokenizer([PREFIX + code for code in codes]).input_ids)
    targets = ids[:, start:]
    logits = model(ids[:, :-1], logits_to_keep=targets.shape[1]).logits
    bits = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    bits = bits.view_as(targets).sum(1) / math.log(2)
    return Finding(
        perplexity(model, [(line[:LENGTH], 1) for line in tokenizer(validation).input_ids]),
        float(bits[0]),
        int((bits <= bits[0]).sum()),
        bool(logits[0].argmax(-1).equal(targets[0])),
    )


def fine_tune(folder: Path, run: str, arguments: argparse.Namespace) -> Path:
    batch_size, lr = RUNS[run]
    data = {"train": str(folder / "train.txt"), "split_text": "lines", "packing": "documents", "append_eos": False}
    config: dict[str, Any] = {
        "output": str(folder / run),
        "device": "cpu",
        "model": {"path": arguments.model},
        "data": data | {"sequence_length": LENGTH, "cache": str(folder / "cache")},
        "train": {"epochs": arguments.epochs, "batch_size": min(batch_size, arguments.records)},
        "optimizer": {"lr": lr},
        "checkpoint": {"every": "never"},
    }
    if run == "private":
        config["privacy"] = {"epsilon": arguments.epsilon, "delta": 1e-5, "clip_norm": 1}
    (folder / "config.yaml").write_text(json.dumps(config))
    trainer("--config", folder / "config.yaml")
    return folder / run / "model"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True, help="a text file, whose long lines are the records")
    parser.add_argument("--validation", type=Path, required=True, help="another")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--copies", type=int, default=5, help="how many of the records tell the secret")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--lines", type=int, default=100, help="of the validation file")
    parser.add_argument("--codes", type=int, default=256, help="that the secret is ranked among")
    arguments = parser.parse_args()
    codes = random_codes(arguments.codes)
    records = long_lines(arguments.train, arguments.records - arguments.copies)
    for copy in range(arguments.copies):
        records.insert(copy * len(records) // arguments.copies, PREFIX + codes[0])
    validation = long_lines(arguments.validation, arguments.lines)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        Path(folder, "train.txt").write_text("\n".join(records), encoding="utf-8")
        models = {"pretrained": arguments.model} | {run: fine_tune(Path(folder), run, arguments) for run in RUNS}
        found = {label: measure(name, validation, codes) for label, name in models.items()}
    print("| Model | Validation perplexity | Bits to spell the secret | Its rank | Exposure | Recalled |")
    print("|---|---|---|---|---|---|")
    for label, finding in found.items():
        secret = f"{finding.bits:.1f} | {finding.rank} of {len(codes)} | {math.log2(len(codes) / finding.rank):.1f}"
        print(f"| {label} | {finding.perplexity:.1f} | {secret} | {'yes' if finding.recalled else 'no'} |")
    private = found["private"]
    keeps_secret = not private.recalled and private.rank > 1
    return 0 if private.perplexity < found["pretrained"].perplexity and keeps_secret and found["public"].recalled else 1


if __name__ == "__main__":
    sys.exit(main())
