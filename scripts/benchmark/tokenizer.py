"""Times the trainer's tokenizer beside Hugging Face tokenizers, on the same cores, and checks that the ids agree.

    scripts/setup.sh text_driver
    python scripts/benchmark/tokenizer.py path/to/tokenizer.json... --text wikitext=wiki.test.raw

Besides the files given with --text, it uses Python's own library as source code and, for non-Latin text, the
translated messages under /usr/share/locale. The trainer starts with an empty word cache each time. Hugging Face
tokenizers is warmed up, runs encode_batch_fast, and gets the document size that suits it best.
"""

import argparse
import gettext
import json
import os
import subprocess
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer  # type: ignore[import-untyped, unused-ignore]

DRIVER = Path(os.environ.get("TRAINER_BUILD", Path(__file__).resolve().parents[2] / "build")) / "bin/text_driver"
DOCUMENT_SIZES = (256, 2048, 16384)
LANGUAGES = {"chinese": "zh_CN", "japanese": "ja", "korean": "ko", "russian": "ru"}


def translations(language: str) -> Iterator[str]:
    """Each distinct message that is mostly beyond ASCII, once."""
    seen: set[str] = set()
    for path in sorted(Path("/usr/share/locale", language).glob("LC_MESSAGES/*.mo")):
        with path.open("rb") as file:
            messages: Iterable[str] = vars(gettext.GNUTranslations(file))["_catalog"].values()
        for message in messages:
            if message not in seen and 3 * len(message.encode("ascii", "ignore")) < len(message.encode()):
                seen.add(message)
                yield message + "\n"


def joined(parts: Iterable[str], size: int) -> Iterator[str]:
    """The parts, joined into strings of at least `size` bytes; the last may be shorter."""
    held: list[str] = []
    held_size = 0
    for part in parts:
        held.append(part)
        held_size += len(part.encode())
        if held_size >= size:
            yield "".join(held)
            held, held_size = [], 0
    if held:
        yield "".join(held)


def corpora(texts: list[str], size: int) -> dict[str, str]:
    sources: dict[str, Iterable[str]] = {}
    for text in texts:
        name, _, path = text.rpartition("=")
        sources[name or Path(path).name] = Path(path).read_text(encoding="utf-8").splitlines(keepends=True)
    library = Path(sysconfig.get_path("stdlib"))
    sources["code"] = (path.read_text(encoding="utf-8") for path in sorted(library.glob("*.py")))
    sources |= {name: translations(language) for name, language in LANGUAGES.items()}
    return {name: text for name, parts in sources.items() if (text := next(joined(parts, size), ""))}


def time_theirs(tokenizer: Tokenizer, documents: list[str], cpu_time: bool) -> float:
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    encodings = tokenizer.encode_batch_fast(documents, add_special_tokens=False)
    seconds = clock() - start
    del encodings  # freeing them is not counted
    return seconds


def compare(path: Path, name: str, text: str, repeats: int, cpu_time: bool) -> str:
    tokenizer = Tokenizer.from_file(str(path))
    cuttings = [list(joined(text.splitlines(keepends=True), size)) for size in DOCUMENT_SIZES]
    theirs, documents = min((time_theirs(tokenizer, cut, cpu_time), cut) for _ in range(repeats) for cut in cuttings)
    command = [str(DRIVER), str(path), "time", str(len(os.sched_getaffinity(0)))]
    runs = [json.loads(subprocess.check_output(command, input=json.dumps(documents).encode())) for _ in range(repeats)]
    if runs[0]["ids"] != [each.ids for each in tokenizer.encode_batch_fast(documents, add_special_tokens=False)]:
        raise SystemExit(f"{path} gives other ids than Hugging Face tokenizers on {name}")
    ours, load = (min(run[key] for run in runs) for key in ("cpu_seconds" if cpu_time else "seconds", "load_seconds"))
    megabytes = len(text.encode()) / 1e6
    return (
        f"| {path.parent.name} | {name} | {megabytes:.1f} | {megabytes / ours:.0f} | {megabytes / theirs:.1f} "
        f"| {theirs / ours:.1f}x | {load * 1000:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizers", nargs="+", type=Path, help="tokenizer.json files")
    parser.add_argument("--text", action="append", default=[], metavar="NAME=FILE")
    parser.add_argument("--megabytes", type=float, default=2, help="the most text of each kind")
    parser.add_argument("--repeats", type=int, default=2, help="the best time counts")
    parser.add_argument("--cpu-time", action="store_true", help="counts processor time, for a machine that is busy")
    options = parser.parse_args()
    texts = corpora(options.text, int(options.megabytes * 1e6))
    print("| Tokenizer | Text | MB | Trainer, MB/s | Hugging Face, MB/s | Ratio | Load, ms |\n" + "|---" * 7 + "|")
    for path in options.tokenizers:
        for name, text in texts.items():
            print(compare(path, name, text, options.repeats, options.cpu_time), flush=True)


if __name__ == "__main__":
    main()
