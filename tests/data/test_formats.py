"""Files written by Python's json, csv and gzip and by pyarrow are read back as they were written."""

import csv
import gzip
import io
import json
import os
import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub.mock_hub import MockHub
from support.programs import BIN

EOS = 256
PIECES = ["a", "word ", " ", "\n", '"', "\\", '\\"', ",", ";", "\t", "{", "]", ":", "é", "語", "😀", "\x01", '"text":']
needs_parquet = pytest.mark.skipif(not (BIN / "libtrainer_parquet.so").exists(), reason="built without Parquet")


def awkward(generator, pieces):
    return "x" + "".join(generator.choices(PIECES, k=pieces))


GENERATOR = random.Random(0)
TEXTS = [awkward(GENERATOR, GENERATOR.randrange(400)) for _ in range(700)]
ROWS = [{"id": i, "meta": {"text": "decoy"}, "text": text} for i, text in enumerate([*TEXTS[:9], "", *TEXTS[9:]])]


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows).encode()


def table(rows, header=("id", "meta", "text"), **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([header, *(row.values() for row in rows)])
    return out.getvalue().encode()


def parquet(rows, schema=None, **options):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows, schema), out, **options)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two_frames(compress, data):
    return compress(data[:1000]) + compress(data[1000:])


def as_windows_saves(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


def texts_of(found):
    assert all(tokens[-1] == EOS for tokens, _ in found)
    return [bytes(tokens[:-1]).decode() for tokens, _ in found]


FORMATS = {
    "a.jsonl": lambda: json_lines(ROWS),
    "blank-rows.NDJSON": lambda: as_windows_saves(json_lines(ROWS, ensure_ascii=False).replace(b"\n", b"\n \n")),
    "array.json": lambda: json.dumps(ROWS).encode(),
    "pretty.json": lambda: as_windows_saves(json.dumps(ROWS, indent=2).encode()),
    "lines.json.gz": lambda: in_two_frames(gzip.compress, json_lines(ROWS)),
    "a.JSONL.ZST": lambda: in_two_frames(zstd, json_lines(ROWS)),
    "a.csv": lambda: table(ROWS),
    "excel.CSV": lambda: as_windows_saves(table(ROWS, ("Id", "Meta", "Text "), delimiter=";", lineterminator="\n")),
    "quoted.csv.gz": lambda: gzip.compress(b"\n,,\n" + table(ROWS, quoting=csv.QUOTE_ALL) + b",,\r\n\r\n"),
    "a.tsv": lambda: table(ROWS, delimiter="\t"),
    "a.parquet": lambda: parquet(ROWS, row_group_size=200, compression="zstd"),
    "large.PARQUET": lambda: parquet(ROWS, pa.schema({"text": pa.large_string()})),
    "categories.parquet": lambda: parquet(ROWS, pa.schema({"text": pa.dictionary(pa.int32(), pa.string())})),
}


def cases(names):
    return [pytest.param(name, marks=[needs_parquet] if name.lower().endswith("parquet") else []) for name in names]


@pytest.mark.parametrize("name", cases(FORMATS))
def test_each_row_is_a_document(name, tmp_path, examples):
    (tmp_path / name).write_bytes(FORMATS[name]())
    assert texts_of(examples(name)) == TEXTS


def test_a_space_after_each_separator_is_no_part_of_a_cell(tmp_path, examples):
    (tmp_path / "spaced.csv").write_text('id, text\n1, one\n2, "t, wo"\n')
    (tmp_path / "plain.csv").write_text("sep=|\nid|text\n3| three\n")
    assert texts_of(examples(["spaced.csv", "plain.csv"])) == ["one", "t, wo", " three"]


@pytest.mark.parametrize("shift", range(4))
def test_a_text_file_is_one_document_wherever_reads_end(shift, tmp_path, examples):
    text = "x" * shift + "😀\n" * 50_000
    (tmp_path / "a.txt").write_bytes(as_windows_saves(text.encode()))
    assert texts_of(examples("a.txt")) == [text]


@pytest.mark.parametrize("seed", range(3))
def test_a_long_json_string_streams(seed, tmp_path, examples):
    texts = ["before", awkward(random.Random(seed), 400_000), "after"]
    (tmp_path / "a.jsonl").write_bytes(json_lines({"a": [1], "text": text, "z": "z"} for text in texts))
    assert texts_of(examples("a.jsonl")) == texts


@pytest.mark.parametrize("name", cases(["a.jsonl", "a.csv", "a.parquet"]))
def test_ids_are_taken_as_they_are(name, tmp_path, examples):
    rows = [{"input_ids": ids} for ids in ([5, 0, 70000], [], [7, 8])]
    content = {"a.jsonl": json_lines(rows), "a.csv": table(rows, ["input_ids"]), "a.parquet": parquet(rows)}
    (tmp_path / name).write_bytes(content[name])
    assert [tokens for tokens, _ in examples(name, vocabulary=70001)] == [[5, 0, 70000], [7, 8]]


def megatron(sequences, starts, dtype=np.uint16):
    sizes = np.array([len(sequence) for sequence in sequences], np.int32)
    offsets = (np.cumsum(sizes, dtype=np.int64) - sizes) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {np.uint16: 8, np.int32: 4}[dtype], len(sizes), len(starts))
    index = header + sizes.tobytes() + offsets.tobytes() + np.array(starts, np.int64).tobytes()
    return index, np.concatenate(sequences).astype(dtype).tobytes()


@pytest.mark.parametrize(("entry", "dtype"), [("a", np.uint16), ("a.bin", np.int32), ("a.*", np.uint16)])
def test_megatron_documents_join_their_sequences(entry, dtype, tmp_path, examples):
    long = [i % 50000 for i in range(70000)]
    index, tokens = megatron([[1, 2], [60000], [], long, [4, 5]], [0, 2, 3, 4, 5], dtype)
    (tmp_path / "a.idx").write_bytes(index)
    (tmp_path / "a.bin").write_bytes(tokens)
    assert [tokens for tokens, _ in examples(entry, vocabulary=60001)] == [[1, 2, 60000], long, [4, 5]]


def test_a_damaged_megatron_set_is_named(tmp_path, refusal):
    index, tokens = megatron([[1, 2], [3, 999]], [0, 1, 2])
    for idx, data, message in [
        (index, tokens, "a.bin: row 2 has the token id 999"),
        (index, tokens[:-1], "a.bin is cut short"),
        (index[:-1], tokens, "a.idx is not a usable Megatron index: it is too short"),
        (b"TNTIDX" + index[6:], tokens, "does not begin with MMIDIDX"),
    ]:
        (tmp_path / "a.idx").write_bytes(idx)
        (tmp_path / "a.bin").write_bytes(data)
        assert message in refusal("a.bin")


def test_lists_keep_their_order_and_globs_are_sorted(tmp_path, examples):
    for name in ["c/b.txt", "c/a.TXT", "c/deep/er/d.txt", "c/.hidden.txt", "c/e.md", "z[1].txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts_of(examples(["z[1].txt", "~/c/*.txt"])) == ["z[1].txt", "c/a.TXT", "c/b.txt"]
    assert texts_of(examples("c/**/*.txt")) == ["c/a.TXT", "c/b.txt", "c/deep/er/d.txt"]


GOOD = b'{"text": "fine"}\n'
FAULTS = {
    "syntax.jsonl": (GOOD + b'\n{"text": oops}\n', "syntax.jsonl:3: row 2 is not valid JSON"),
    "first.jsonl": (GOOD * 20000 + b"{}\n" + GOOD * 20000 + b"?", "first.jsonl:20001: row 20001 has no field"),
    "open.jsonl": (GOOD + b'{"text": "a"\n' + GOOD, "open.jsonl:2: row 2 is not closed"),
    "string.jsonl": (b'{"text": "a\nb"}', "string.jsonl:1: row 1 has a string that is not closed"),
    "column.jsonl": (b'{"body": "a", "id": 1}', 'has no field "text": it has "body" and "id"'),
    "number.jsonl": (b'{"text": 5}', 'has a number in "text"'),
    "id.jsonl": (GOOD + b'{"input_ids": [1, 257]}', "id.jsonl:2: row 2 has the token id 257"),
    "negative.jsonl": (b'{"input_ids": [-1]}', "has the token id -1"),
    "fraction.jsonl": (b'{"input_ids": [1.5]}', "must hold whole numbers"),
    "shifted.jsonl": (b'{"input_ids": [1, 2], "labels": [2, 3]}', "has the label 2 for the id 1"),
    "deep.jsonl": (b'{"text": "a", "b": ' + b"[" * 100000 + b"]" * 100000 + b"}", "row 1 is not valid JSON"),
    "unclosed.json": (b"[" + GOOD, "unclosed.json:2: expected a comma or the ]"),
    "strings.json": (b'["a"]', "expected a row, which is a JSON object"),
    "latin1.txt": (b"fine\ncaf\xe9\n", "latin1.txt:2: this is not UTF-8"),
    "wide.csv": ("text\na\n".encode("utf-16"), "wide.csv:1: this is not UTF-8"),
    "ragged.csv": (b'id,text\n1,"a\nb"\n2,c,d\n', "ragged.csv:4: this row has 3 cells but the header has 2"),
    "quote.csv": (b'text\n"a\nb\n', "quote.csv:2: a quote opened in this row is never closed"),
    "twice.csv": (b"text,text\na,b\n", 'has the column "text" twice'),
    "column.csv": (b"id,body\n1,a\n", 'it has "id" and "body"'),
    "short.txt.gz": (gzip.compress(GOOD * 100)[:-5], "short.txt.gz: it is cut short"),
    "short.txt.zst": (zstd(GOOD * 100)[:-5], "short.txt.zst: it is cut short"),
    "plain.txt.gz": (GOOD, "cannot decompress plain.txt.gz"),
    "column.parquet": (parquet([{"id": 1, "body": "a"}]), 'column.parquet: row 1 has no field "text": it has "id" and'),
    "short.parquet": (parquet([{"text": "a"}])[:-5], "cannot read short.parquet as Parquet"),
}


@pytest.mark.parametrize("name", cases(FAULTS))
def test_a_fault_is_reported_where_it_is(name, tmp_path, refusal):
    content, message = FAULTS[name]
    (tmp_path / name).write_bytes(content)
    assert message in refusal(name)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("a.txt", "No such file"),
        ("*.txt", "matches no file"),
        (".", "with a glob"),
        ("hf://datasets/a/b", "OWNER/NAME"),
    ],
)
def test_an_entry_must_name_files(entry, message, refusal):
    text = refusal(entry)
    assert "run.yaml:" in text
    assert message in text


def test_a_hub_data_set_is_downloaded_once_and_then_works_offline(tmp_path, monkeypatch, request, examples, refusal):
    hub = MockHub()
    request.addfinalizer(hub.stop)
    index, tokens = megatron([[1, 2]], [0, 1])
    files = {f"en/train-{i}.jsonl": json_lines([{"input_ids": [i, 9]}]) for i in (1, 0)}
    hub.publish("datasets/owner/name", files | {"en/test.jsonl": b"?", "m.idx": index, "m.bin": tokens}, "v2")
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    entries = ["hf://datasets/owner/name@v2/en/train-*.jsonl", "hf://datasets/owner/name@v2/m.bin"]
    assert "the nearest is en/test.jsonl" in refusal("hf://datasets/owner/name@v2/en/test.json")
    for offline in "001":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert [tokens for tokens, _ in examples(entries)] == [[0, 9], [1, 9], [1, 2]]
    assert len(list(tmp_path.glob(".cache/trainer/tokens/*"))) == 1
    assert not list(tmp_path.rglob("test.jsonl"))
