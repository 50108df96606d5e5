"""Times rendering and tokenizing conversations beside Transformers' apply_chat_template with masks.

    python scripts/benchmark/chat.py wiki.test.raw

The messages are pieces of the text. Transformers needs generation tags for its masks, so it gets the model's template
with tags added, and the trainer gets it as it is. The trainer's time is that of a whole `trainer preview` with an empty
cache, and Transformers' is that of parsing the rows and one batched call. Both must give the same tokens and labels.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGE = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
TAGGED = (
    "{% if message['role'] == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
    "{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}{% else %}" + MESSAGE + "{% endif %}"
)


def write_conversations(path: Path, text: Path, turns: int, total: int) -> None:
    """A turn is a question of 5 to 40 words, and an answer of 20 to 160."""
    words, rng = itertools.cycle(text.read_text(encoding="utf-8").split()), random.Random(0)
    sizes = {"user": (5, 40), "assistant": (20, 160)}
    with path.open("w", encoding="utf-8") as out:
        for _ in range(max(1, total // turns)):
            messages = [
                {"role": role, "content": " ".join(itertools.islice(words, rng.randint(*size)))}
                for _ in range(turns)
                for role, size in sizes.items()
            ]
            out.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def time_theirs(tokenizer: Any, path: Path) -> tuple[float, Any]:
    template = tokenizer.chat_template.replace(MESSAGE, TAGGED)
    start = time.perf_counter()
    rows = [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]
    result = tokenizer.apply_chat_template(rows, chat_template=template, return_assistant_tokens_mask=True)
    return time.perf_counter() - start, result


def time_ours(program: str, path: Path) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = {"family": "llama", "layers": 1, "hidden": 64, "heads": 1, "context": 1 << 20, "tokenizer": MODEL}
        data = {"train": str(path), "cache": folder, "packing": "none", "sequence_length": 1 << 20, "shuffle": False}
        config = Path(folder, "run.yaml")
        config.write_text(json.dumps({"model": model, "data": data, "output": "unused"}))
        command = [program, "preview", "--config", str(config), "--json", "--count", "1"]
        start = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        return time.perf_counter() - start, json.loads(done.stdout)


def agree(ours: Any, theirs: Any) -> bool:
    """In the number of tokens, and in the first conversation's tokens and labels."""
    first = ours["sequences"][0]
    labels = [0] + [int(target >= 0) for target in first["targets"][:-1]]
    expected = (sum(map(len, theirs["input_ids"])), theirs["input_ids"][0], theirs["assistant_masks"][0])
    return bool((ours["tokens"], first["tokens"], labels) == expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 1000], help="in a conversation")
    parser.add_argument("--total", type=int, default=20_000, help="turns in all conversations together")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--program", default="trainer")
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    print("| Turns | Tokens | trainer, s | Transformers, s | Speed |\n|---|---|---|---|---|")
    for turns in options.turns:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            write_conversations(path, options.text, turns, options.total)
            samples = []
            for _ in range(options.rounds):
                (ours, found), (theirs, expected) = time_ours(options.program, path), time_theirs(tokenizer, path)
                if not agree(found, expected):
                    sys.exit(f"The tokens or labels of conversations with {turns} turns differ.")
                samples.append((ours, theirs))
            ours, theirs = (statistics.median(side) for side in zip(*samples, strict=True))
            print(f"| {turns:,} | {found['tokens']:,} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
