"""Hugging Face tokenizers' side of tokenizing a file, in a process that does not hold PyTorch."""

import json
import pickle
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer


def main(order: str) -> None:
    _, files = pickle.loads(Path(order).read_bytes())
    start, count = time.perf_counter(), 0
    tokenizer = Tokenizer.from_file(str(files.model / "tokenizer.json"))
    with files.data.open() as file:
        while lines := file.readlines(2**22):
            count += sum(map(len, tokenizer.encode_batch_fast([json.loads(line)["text"] for line in lines])))
    (files.output / "rank-0.json").write_text(json.dumps({"seconds": [time.perf_counter() - start], "answer": count}))


if __name__ == "__main__":
    main(sys.argv[1])
