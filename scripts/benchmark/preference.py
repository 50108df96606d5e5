"""Runs DPO beside TRL's DPOTrainer, on the CPU, from the same weights and in the same order.

    PYTHONPATH=scripts python -m benchmark.preference --pairs dpo_en_demo.json

It needs the peers' Python and a trainer on PATH. The trainer's time runs from its launch to its last step. TRL's is
that of `train` alone, without importing, loading and tokenizing. docs/preference.md has results.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.utils import cached_file

from benchmark.accuracy import load, load_tokenizer
from benchmark.cases import LORA_ALPHA, LORA_RANK
from benchmark.machine import ALLOCATOR, openblas_settings
from benchmark.processes import python_command, run_together

SET_UPS = ("trainer", "TRL", "TRL, tuned")
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
SHORTEST_ANSWER = 32


def prepare(options: argparse.Namespace, folder: Path) -> None:
    """Writes the first pairs whose prompt leaves room for an answer, in TRL's form, and an adapter to start from."""
    (folder / "base").symlink_to(Path(cached_file(options.model, "config.json")).parent.resolve())
    tokenizer = load_tokenizer(options.model)
    pairs = []
    for row in json.loads(options.pairs.read_text()):
        parts = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        pair = {key: [{"role": ROLES[m["from"]], "content": m["value"]} for m in part] for key, part in parts.items()}
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False)
        if len(prompt) + SHORTEST_ANSWER <= options.length:
            pairs.append(pair)
    if len(pairs) < options.count + options.held_out:
        raise SystemExit(f"only {len(pairs)} pairs fit in --length {options.length}")
    (folder / "train.json").write_text(json.dumps(pairs[: options.count]))
    (folder / "held-out.json").write_text(json.dumps(pairs[options.count :][: options.held_out]))
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    peft.get_peft_model(load(folder / "base"), lora).save_pretrained(folder / "adapter")


def config_of(options: argparse.Namespace, method: str, folder: Path) -> dict[str, Any]:
    inputs = folder.parent
    validation = {"validation": str(inputs / "held-out.json")} if options.held_out else {}
    return {
        "output": str(folder / "run"),
        "device": "cpu",
        "model": {"path": str(inputs / ("adapter" if method == "lora" else "base"))},
        "data": {"train": str(inputs / "train.json"), "cache": str(folder / "cache")}
        | {"sequence_length": options.length, "shuffle": False}
        | validation,
        "train": {"batch_size": options.batch_size},
        "optimizer": {"lr": options.lr},
        "checkpoint": {"every": "never"},
        "preference": {"loss": "dpo", "beta": 0.1},
    } | ({"lora": {}} if method == "lora" else {})


def run(options: argparse.Namespace, method: str, set_up: str, folder: Path) -> str:
    """A row of the table."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_of(options, method, folder)))
    if set_up == "trainer":
        metrics = folder / "run/metrics.jsonl"
        finished = run_together([["trainer", "--config", str(folder / "config.json")]], folder / "log", metrics)
        rows = [json.loads(line) for line in metrics.read_text().splitlines()]
        seconds = max(time for time, row in zip(finished.line_seconds, rows, strict=True) if "loss" in row)
    else:
        settings = ALLOCATOR + (openblas_settings(folder.parent) if options.openblas else [])
        finished = run_together([python_command("peer_dpo", folder, set_up, settings=settings)], folder / "log")
        found = json.loads((folder / "found.json").read_text())
        rows, seconds = found["rows"], found["seconds"]
    last = {key: value for row in rows for key, value in row.items()}
    keys = ("loss", "eval_loss", "eval_reward_accuracy", "eval_reward_margin")
    figures = " | ".join(f"{last[key]:.4f}" if key in last else "" for key in keys)
    return f"| {method} | {set_up} | {options.count / seconds:.3f} | {finished.peak_memory_bytes >> 20:,} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, required=True, help="a JSON list of LLaMA-Factory's ShareGPT pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=("full", "lora"), default=("full", "lora"))
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=SET_UPS)
    parser.add_argument("--count", type=int, default=8, help="pairs to train on, once each")
    parser.add_argument("--held-out", type=int, default=0, help="pairs to evaluate on, which slows the trainer's start")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--openblas", action="store_true", help="gives TRL OpenBLAS, which is faster on AMD")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(options, Path(name))
        print("| Method | Set-up | Pairs/s | Peak MiB | Last loss | Held-out loss | Reward accuracy | Reward margin |")
        print("|---|---|---|---|---|---|---|---|")
        jobs = [(method, set_up) for method in options.methods for set_up in options.set_ups]
        for number, (method, set_up) in enumerate(jobs):
            print(run(options, method, set_up, Path(name, str(number))), flush=True)


if __name__ == "__main__":
    main()
