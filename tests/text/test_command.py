"""`trainer tokenize`."""

import json
import random

import pytest
from support import tokenizer_zoo as zoo
from support.programs import trainer


def tokenize(tokenizer, *arguments):
    return [json.loads(line) for line in trainer("tokenize", "--tokenizer", tokenizer, *arguments).stdout.splitlines()]


@pytest.mark.parametrize("family", ["neox", "llama3", "llama2"])
def test_a_large_file_gives_the_ids_of_the_whole_text_with_no_token_added(family, tmp_path):
    oracle, rng = zoo.build(family), random.Random(2)
    oracle.save(str(tmp_path / "tokenizer.json"))
    text = "a" + zoo.awkward_text(rng, 40_000) + zoo.unbroken_text(rng, 200_000)
    text = text.replace("\r", "").replace("\0", "")
    (tmp_path / "large.txt").write_text(text)
    same = tokenize(tmp_path, tmp_path / "large.txt") == [oracle.encode(text, add_special_tokens=False).ids]
    assert same


def test_each_row_of_each_file_is_a_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "hi"}\n{"body": "\\u00e9"}\n')
    (tmp_path / "b.csv").write_text("n,body\n1,A\n")
    lines = tokenize("bytes", "--text-field", "body", tmp_path / "a.jsonl", tmp_path / "b.csv")
    assert lines == [[104, 105], [195, 169], [65]]


def test_bad_input_is_named(tmp_path):
    (tmp_path / "latin.txt").write_bytes(b"fine\ncaf\xe9\n")
    assert "latin.txt:2" in trainer("tokenize", "--tokenizer", "bytes", tmp_path / "latin.txt", status=2).stderr
    assert "absent.txt" in trainer("tokenize", "--tokenizer", "bytes", tmp_path / "absent.txt", status=2).stderr
    assert "no tokenizer" in trainer("tokenize", "--tokenizer", tmp_path, tmp_path / "latin.txt", status=2).stderr
