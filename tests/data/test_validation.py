"""Which files a glob stands for, and that no validation data is trained on by accident."""

import itertools
import json
import random

import pytest
from data.test_formats import texts_of
from data.test_instructions import write_rows
from support.programs import trainer


@pytest.fixture
def sides(sequences):
    """The tokens of each side."""

    def read(train, **options):
        both = sequences(train, **options), sequences(train, "--validation", **options)
        return [[token for sequence in side for token in sequence["tokens"]] for side in both]

    return read


def numbered_documents(path, sizes):
    """Ids count up through the corpus, so a token tells where it came from."""
    ends = list(itertools.accumulate(sizes))
    documents = [list(range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]
    write_rows(path, [{"input_ids": ids} for ids in documents])
    return documents


@pytest.mark.parametrize(("seed", "fraction"), list(enumerate([0.001, 0.05, 0.1, 0.3, 0.5, 0.9])))
def test_a_fraction_holds_out_whole_documents(seed, fraction, tmp_path, sides):
    draw = random.Random(seed)
    sizes = [2 + int(draw.expovariate(1 / 30)) for _ in range(draw.randrange(40, 400))]
    documents = numbered_documents(tmp_path / "a.jsonl", sizes)
    options = {"validation": fraction, "vocabulary": sum(sizes)}
    train, validation = sides("a.jsonl", sequence_length=16, **options)
    held_out = set(validation)
    assert validation == [token for ids in documents if ids[0] in held_out for token in ids]
    assert train == [token for ids in documents if ids[0] not in held_out for token in ids]
    assert 0.5 * fraction * sum(sizes) <= len(validation) <= max(1.5 * fraction * sum(sizes), max(sizes))
    assert sides("a.jsonl", sequence_length=23, **options) == [train, validation]


def test_held_out_documents_come_from_all_over_and_follow_the_seed(tmp_path, sequences):
    numbered_documents(tmp_path / "a.jsonl", [10] * 4000)
    picks = []
    for seed in (1, 2):
        found = sequences("a.jsonl", "--validation", f"--set=train.seed={seed}", validation=0.1, vocabulary=40000)
        picks.append({token // 10 for sequence in found for token in sequence["tokens"]})
        assert len(picks[-1]) == 400
        assert all(70 < sum(pick // 1000 == quarter for pick in picks[-1]) < 130 for quarter in range(4))
    assert len(picks[0] & picks[1]) < 80


def test_a_few_long_documents_give_stretches_and_a_note(tmp_path, sides, run_preview):
    numbered_documents(tmp_path / "a.jsonl", [800, 800])
    options = {"validation": 0.05, "vocabulary": 1600, "sequence_length": 16}
    train, validation = sides("a.jsonl", **options)
    assert (len(validation), sorted(train + validation)) == (80, list(range(1600)))
    assert "with 2 documents" in run_preview("a.jsonl", **options).stderr


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a", "b", "val"):
        write_rows(tmp_path / f"data/{name}.jsonl", [{"text": name}])
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("train", "validation", "trained", "validated", "note"),
    [
        ("data/*.jsonl", "data/val.jsonl", "a b", "val", "data.train: left out data/val.jsonl"),
        ("data/*.jsonl", "./data/../data/v*.jsonl", "a b", "val", "data.train: left out data/val.jsonl"),
        ("data/*.jsonl", "link.jsonl", "a b", "val", "data.train: left out data/val.jsonl"),
        ("data/a.jsonl", "data/*.jsonl", "a", "b val", "data.validation: left out data/a.jsonl"),
        (["data/b*", "data/[ab].jsonl"], "data/val.jsonl", "b a", "val", "counts once"),
        (["data/[ab].jsonl", "data/a.jsonl"], ["data/v*", "data/*l.jsonl"], "a b", "val", "counts once"),
        (["data/a.jsonl"] * 2, "data/val.jsonl", "a a", "val", ""),
        (["data/a.jsonl", "data/val.jsonl"], "data/val.jsonl", "a val", "val", "warning: data.validation has data/val"),
    ],
)
def test_a_glob_leaves_out_what_is_taken(train, validation, trained, validated, note, folder, sides, run_preview):
    (folder.parent / "link.jsonl").symlink_to(folder / "val.jsonl")
    expected = [[token for text in side.split() for token in (*text.encode(), 256)] for side in (trained, validated)]
    assert sides(train, validation=validation) == expected
    assert note in run_preview(train, validation=validation).stderr


def test_a_glob_that_is_left_with_nothing_is_refused(folder, refusal):
    assert "data.train matches only data/a.jsonl" in refusal("data/a*", validation="data/*.jsonl")


def test_copies_of_validation_rows_are_counted(tmp_path, run_preview):
    rows = [{"text": f"row {i:03}"} for i in range(100)]
    write_rows(tmp_path / "a.jsonl", rows)
    write_rows(tmp_path / "v.jsonl", [{"text": "new"}, *rows[5:8]])
    assert "has a copy of 3 of its 4 documents" in run_preview("a.jsonl", validation="v.jsonl").stderr
    for packing in ("concat", "documents"):
        options = {"validation": 0.02, "packing": packing, "sequence_length": 8}
        assert "copy" not in run_preview("a.jsonl", **options).stderr
        assert "has a copy of 4 of its 4 documents" in run_preview(["a.jsonl"] * 2, **options).stderr


def test_globs_follow_links_and_miss_none(folder, examples, refusal):
    elsewhere = folder.parent / "elsewhere"
    elsewhere.mkdir()
    write_rows(elsewhere / "c.jsonl", [{"text": "c"}])
    (folder / "more").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder)
    assert texts_of(examples("data/**/*.jsonl")) == ["a", "b", "c", "val"]
    (folder / "gone.jsonl").symlink_to("unmounted")
    assert "data/gone.jsonl cannot be read" in refusal("data/*.jsonl")


@pytest.mark.parametrize(
    ("glob", "output", "status"),
    [
        ("**/*.jsonl", "runs/a", 2),
        ("data/*.jsonl", "data", 2),
        ("*/*.jsonl", "run", 2),
        ("~/data/**", "./data/../data/run", 2),
        ("data/*.jsonl", "data/run", 0),
        ("**/val*.jsonl", "runs/a", 0),
        ("data/**/*.jsonl", "database", 0),
    ],
)
def test_a_glob_may_not_match_what_the_run_writes(glob, output, status, folder):
    model = {"family": "gptj", "layers": 1, "hidden": 8, "heads": 1}
    (folder.parent / "run.yaml").write_text(json.dumps({"model": model, "data": {"train": glob}, "output": output}))
    done = trainer("prepare", "--config", "run.yaml", cwd=folder.parent, status=status)
    assert ("would match what the run writes" in done.stderr) == (status == 2)
