"""Measures the time and peak memory of building the token cache, for a text repeated to each size in each format."""

import argparse
import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = ["lines.txt", "one-line.txt", "rows.jsonl", "one-row.jsonl", "one-line.json", "rows.csv", "rows.parquet"]


def write_corpus(path: Path, source: Path, size: int) -> None:
    text = source.read_text(encoding="utf-8")
    copies = max(1, round(size / len(text.encode())))
    lines = [line for line in text.splitlines() if line.strip()]
    rows = [json.dumps({"text": line}, ensure_ascii=False) for line in lines]
    if path.suffix == ".parquet":
        import pyarrow as pa  # type: ignore
        import pyarrow.parquet as pq  # type: ignore

        table = pa.concat_tables([pa.table({"text": lines})] * copies)
        pq.write_table(table, path, row_group_size=len(table))
        return
    with path.open("w", encoding="utf-8", newline="") as out:
        if path.suffix == ".csv":
            out.write("text\n")
            csv.writer(out).writerows([line] for _ in range(copies) for line in lines)
            return
        head, body, tail = {
            "lines.txt": ("", text, ""),
            "one-line.txt": ("", " ".join(lines), ""),
            "rows.jsonl": ("", "\n".join(rows) + "\n", ""),
            "one-row.jsonl": ('{"text": "', json.dumps(text, ensure_ascii=False)[1:-1], '"}'),
            "one-line.json": ("[", ",".join(rows) + ",", rows[0] + "]"),
        }[path.name]
        out.writelines([head, *[body] * copies, tail])


def measure(command: list[str]) -> tuple[float, int]:
    """Seconds, and peak resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=FORMATS)
    parser.add_argument("--program", default="trainer")
    options = parser.parse_args()
    print("| Corpus | MB | Build, s | Peak memory, MB | Warm start, s |\n|---|---|---|---|---|")
    for name in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                corpus, config = Path(folder, name), Path(folder, "run.yaml")
                # A child inherits this process's peak memory, so the corpus is made elsewhere.
                writer = multiprocessing.Process(target=write_corpus, args=(corpus, options.text, megabytes * 10**6))
                writer.start()
                writer.join()
                model = {"family": "gptj", "layers": 1, "hidden": 64, "heads": 1, "tokenizer": options.tokenizer}
                data = {"train": str(corpus), "cache": folder}
                config.write_text(json.dumps({"model": model, "data": data, "output": "unused"}))
                command = [options.program, "preview", "--config", str(config)]
                (cold, peak), (warm, _) = measure(command), measure(command)
                print(f"| {name} | {megabytes} | {cold:.1f} | {peak / 1e6:.0f} | {warm:.2f} |", flush=True)


if __name__ == "__main__":
    main()
