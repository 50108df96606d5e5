"""Trains a job of preference.py with TRL's DPOTrainer, and writes what it found as JSON."""

import json
import sys
import time
from pathlib import Path

import peft
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from benchmark.accuracy import load, load_tokenizer


def main(folder: Path, set_up: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    train, held_out = (json.loads((folder.parent / f"{name}.json").read_text()) for name in ("train", "held-out"))
    name, batch_size = (folder.parent / "base").resolve(), config["train"]["batch_size"]
    has_adapter = "lora" in config
    model = load(name)
    if has_adapter:
        model = peft.PeftModel.from_pretrained(model, config["model"]["path"], is_trainable=True)
    # Tuned, it pads a side only to the other's length, and computes nothing twice.
    is_tuned = set_up == "TRL, tuned"
    arguments = DPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=False,
        max_length=config["data"]["sequence_length"],
        beta=config["preference"]["beta"],
        learning_rate=config["optimizer"]["lr"],
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=1 if is_tuned else batch_size,
        gradient_accumulation_steps=batch_size if is_tuned else 1,
        gradient_checkpointing=not is_tuned,
        per_device_eval_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(
        model,
        None if has_adapter else load(name),
        arguments,
        train_dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        processing_class=load_tokenizer(name),
    )
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    if held_out:
        trainer.evaluate()
    names = {"eval_rewards/accuracies": "eval_reward_accuracy", "eval_rewards/margins": "eval_reward_margin"}
    rows = [{names.get(key, key): value for key, value in row.items()} for row in trainer.state.log_history]
    (folder / "found.json").write_text(json.dumps({"seconds": seconds, "rows": rows}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
