"""Private runs of a tiny new model."""

import json
import random

from support.experiments import LENGTH, VOCABULARY, write_config
from support.reruns import MODEL

RECORDS = 40


def make_records(count=RECORDS, seed=0):
    draw = random.Random(seed)
    return [{"input_ids": draw.choices(range(1, VOCABULARY), k=draw.randint(2, LENGTH))} for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def private_config(folder, rows=None, **sections):
    """Six steps at a rate of 0.1 and an epsilon of 2, of folder/base if that is there."""
    write_rows(folder / "train.jsonl", make_records() if rows is None else rows)
    write_rows(folder / "validation.jsonl", make_records(3, seed=1))
    defaults = {
        "model": {} if (folder / "base").exists() else MODEL,
        "train": {"steps": 6, "batch_size": 4},
        "optimizer": {"lr": 0.01},
        "privacy": {"epsilon": 2, "delta": 1e-5},
    }
    return write_config(folder, **sections | {name: part | sections.get(name, {}) for name, part in defaults.items()})


def ledger(output):
    return json.loads((output / "privacy.json").read_text())
