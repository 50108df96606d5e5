"""Runs of a tiny model on text, with prompts."""

import json

from support.experiments import write_config

AWKWARD = "</script><b>&amp;\x1b[2J\x9b'\"\\\n$x"


def text_config(folder, **sections):
    (folder / "train.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    (folder / "validation.txt").write_text("The lazy fox jumps over the quick dog.")
    defaults = {
        "model": dict(path=None, family="gptj", layers=2, hidden=16, heads=2, context=48),
        "data": dict(train=str(folder / "train.txt"), validation=str(folder / "validation.txt"), sequence_length=48),
        "train": dict(steps=6, batch_size=2, eval_every=3),
        "optimizer": dict(lr=0.01),
        "report": dict(prompts=["The quick", AWKWARD], sample_tokens=5),
    }
    if "path" in sections.get("model", {}):
        del defaults["model"]
    return write_config(folder, **sections | {name: part | sections.get(name, {}) for name, part in defaults.items()})


def read_samples(output):
    return [json.loads(line) for line in (output / "report/samples.jsonl").read_bytes().splitlines()]
