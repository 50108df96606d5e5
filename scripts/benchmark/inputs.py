"""The models, tokens and text that every contender reads. They are made once, and kept."""

import hashlib
import itertools
import json
import random
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark.cases import Case
from benchmark.jobs import Job
from benchmark.processes import python_command, run_together

IGNORED = -100
Row = dict[str, list[int]]
Batch = list[list[Row]]  # sequences, each of the rows that the trainer packs into it


def uneven_rows(case: Case, draw: random.Random) -> Iterator[Row]:
    """Log-normal lengths around a fifth of the sequence, as in instruction data. The first third is the prompt."""
    while True:
        length = min(case.sequence, max(6, round(case.sequence / 5 * draw.lognormvariate(0, 0.8))))
        ids = draw.choices(range(case.model.vocabulary), k=length)
        yield {"input_ids": ids, "labels": [IGNORED] * (length // 3) + ids[length // 3 :]}


def sequences(case: Case) -> Iterator[list[Row]]:
    draw = random.Random(0)
    while not case.uneven:
        yield [{"input_ids": draw.choices(range(case.model.vocabulary), k=case.sequence)}]
    packed: list[Row] = []
    for row in uneven_rows(case, draw):
        if sum(len(each["input_ids"]) for each in [*packed, row]) > case.sequence:
            yield packed
            packed = []
        packed.append(row)


def batches(job: Job) -> list[Batch]:
    source = sequences(job.case)
    drawn = [list(itertools.islice(source, job.case.batch)) for _ in range(1 if job.case.one_batch else job.steps())]
    return drawn * job.steps() if job.case.one_batch else drawn


def tokens_of(batch: Batch) -> int:
    return sum(len(row["input_ids"]) for sequence in batch for row in sequence)


def targets_of(batch: Batch) -> int:
    labels = (row.get("labels", row["input_ids"]) for sequence in batch for row in sequence)
    return sum(label != IGNORED for each in labels for label in each[1:])


def source_texts() -> list[str]:
    """Python's own library, which is the one body of real text that every machine has."""
    return [path.read_text(encoding="utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def kept(folder: Path, key: object, suffix: str, make: Callable[[Path], object]) -> Path:
    path = folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:16] + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        make(partial)
        partial.rename(path)
    return path


def model_folder(case: Case, cache: Path) -> Path:
    def make(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(case.model.config()))
        if case.shared_weights:
            run_together([python_command("peer_model", folder)], folder.with_suffix(".log"))

    return kept(cache / "models", (case.model.config(), case.shared_weights), "", make)


def write_text(path: Path, megabytes: float) -> None:
    """Documents of 16 kB at most, repeated to the size."""
    pieces = [text[start : start + 16384] for text in source_texts() for start in range(0, len(text), 16384)]
    with path.open("w") as file:
        for piece in itertools.cycle(pieces):
            if file.tell() >= megabytes * 1e6:
                break
            file.write(json.dumps({"text": piece}) + "\n")


def prompts_of(case: Case) -> list[str]:
    """Source code with the lengths of `uneven_rows`, at four characters a token. No two begin alike."""
    rows = itertools.islice(uneven_rows(case, random.Random(0)), case.batch)
    texts = (text[len(text) // 2 :] for text in source_texts() if len(text) > 8 * case.sequence)
    return [text[: 4 * len(row["input_ids"])] for row, text in zip(rows, texts, strict=False)]


def digest_of(completions: list[list[int]]) -> int:
    return int(hashlib.sha256(json.dumps(completions).encode()).hexdigest()[:12], 16)


def data_file(job: Job, cache: Path) -> Path:
    if job.case.task == "prompts":
        prompts = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts_of(job.case))
        return kept(cache / "data", prompts, ".jsonl", lambda path: path.write_text(prompts))
    if job.case.task == "tokenize":
        return kept(cache / "data", job.case.megabytes, ".jsonl", lambda path: write_text(path, job.case.megabytes))
    distinct = batches(job)[: 1 if job.case.one_batch else None]
    lines = "".join(json.dumps(row) + "\n" for batch in distinct for sequence in batch for row in sequence)
    return kept(cache / "data", lines, ".jsonl", lambda path: path.write_text(lines))
