"""data.split_text against Python's own splitting."""

import itertools
import random

import pytest


def documents(text, split):
    lines = text.split("\n")
    if split == "lines":
        return [line for line in lines if line.strip(" \t")]
    return ["\n".join(run) for filled, run in itertools.groupby(lines, lambda line: line.strip(" \t") != "") if filled]


@pytest.mark.parametrize("seed", range(3))
def test_text_is_split_however_it_was_saved(tmp_path, examples, seed):
    draw = random.Random(seed)
    parts = draw.choices(["word", "é", " ", "\t", "\n", "\n"], k=600)
    # Runs that are longer than what is read at once.
    parts[100 * seed] = ["long " * 60000, " " * 300000 + "x", "\n" + " " * 300000 + "\n"][seed]
    text = "".join(parts)
    (tmp_path / "plain.txt").write_text(text)
    (tmp_path / "windows.TXT").write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    for name, split in itertools.product(("plain.txt", "windows.TXT"), ("lines", "paragraphs")):
        found = [tokens for tokens, _ in examples(name, split_text=split)]
        assert found == [[*document.encode(), 256] for document in documents(text, split)]


def test_rows_are_left_whole(tmp_path, examples):
    (tmp_path / "a.jsonl").write_text('{"text": "a\\n\\nb"}\n')
    assert [tokens for tokens, _ in examples("a.jsonl", split_text="lines")] == [[*b"a\n\nb", 256]]
