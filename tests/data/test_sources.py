"""Several sources, their weights, and packing by best fit."""

import json
import random
from collections import Counter

import pytest
import yaml
from data.test_instructions import CHAT, write_rows
from support.experiments import read_metrics, train
from support.programs import trainer


def ids(source, lengths):
    """Rows whose first two ids say where they come from."""
    return [{"input_ids": [source, i] + [0] * (length - 2)} for i, length in enumerate(lengths)]


def test_each_source_is_read_and_packed_in_its_own_way(tmp_path, run_preview):
    write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT[1:3]}])
    (tmp_path / "notes.csv").write_text("body,messages\n" + "n" * 150 + ",x\n")
    write_rows(tmp_path / "tasks.jsonl", [{"q": "Q", "a": "A"}])
    sources = [
        {"files": "chats.jsonl", "chat": "chatml"},
        {"files": "notes.csv", "text_field": "body", "name": "notes"},
        {"files": ["tasks.jsonl"], "prompt": "{q}", "completion": "{a}"},
    ]
    done = run_preview(sources, "--count", 9, sequence_length=100)
    for text in ("assistant\n⟦Hello<|im_end|>", "n⟦" + "n" * 99 + "⟧", "n⟦" + "n" * 49 + "<|endoftext|>⟧", "Q⟦A<|end"):
        assert text in done.stdout
    assert "data.train (notes): 151 tokens in 2 sequences" in done.stderr


def test_plain_text_beside_conversations_loses_nothing(tmp_path, sequences):
    write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT[1:3]}])
    (tmp_path / "notes.txt").write_text("z" * 250)
    found = sequences(["chats.jsonl", "notes.txt"], chat="chatml", sequence_length=100)
    assert sum(each["tokens"].count(ord("z")) for each in found) == 250


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_are_shares_of_the_tokens_all_along(shuffle, tmp_path, sequences):
    lengths, counts, weights = [40, 10, 20], [20, 900, 110], [5, 3, 2]
    for i in range(3):
        write_rows(tmp_path / f"{i}.jsonl", ids(i, [lengths[i]] * counts[i]))
    sources = [{"files": f"{i}.jsonl", "weight": weights[i]} for i in range(3)]
    drawn = [each["tokens"] for each in sequences(sources, packing="none", shuffle=shuffle, vocabulary=1000)]
    assert sum(map(len, drawn)) == pytest.approx(12_000, abs=40)
    tokens = Counter()
    for sequence in drawn:
        tokens[sequence[0]] += len(sequence)
        assert all(abs(tokens[i] - tokens.total() * weights[i] / 10) <= 40 for i in range(3))
    for i in range(3):
        rows = [sequence[1] for sequence in drawn if sequence[0] == i]
        for first in range(0, len(rows), counts[i]):
            one_pass = rows[first : first + counts[i]]
            assert len(set(one_pass)) == len(one_pass)
            assert (one_pass != sorted(one_pass)) == shuffle


def test_a_mixture_resumes_on_another_layout_and_refuses_other_weights(tmp_path):
    rng = random.Random(0)
    for name in "ab":
        write_rows(tmp_path / f"{name}.jsonl", [{"input_ids": rng.choices(range(50), k=9)} for _ in range(7)])
    config = {
        "output": "run",
        "model": {"family": "llama", "layers": 1, "hidden": 16, "heads": 2, "vocabulary": 50},
        "data": {"train": [{"files": "a.jsonl", "weight": 3}, "b.jsonl"], "sequence_length": 8, "validation": 0.2},
        "train": {"steps": 9, "batch_size": 4},
        "optimizer": {"lr": 0.01, "schedule": "constant"},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    train("run.yaml", "--set=output=whole", cwd=tmp_path)
    train("run.yaml", "--set=train.steps=5", cwd=tmp_path)
    train("run.yaml", cwd=tmp_path, ranks=2)
    whole, resumed = ([row["loss"] for row in read_metrics(tmp_path / name, "loss")] for name in ("whole", "run"))
    assert resumed == pytest.approx(whole, rel=1e-4)
    other = "--set=data.train=[{files: a.jsonl, weight: 2}, b.jsonl]"
    assert "data.train was" in trainer("--config", "run.yaml", other, cwd=tmp_path, status=2).stderr
    private = ["--set=privacy={epsilon: 8}", "--set=data.validation=null"]
    assert "remove the weights" in trainer("preview", "--config", "run.yaml", *private, cwd=tmp_path, status=2).stderr


def test_max_sequences_takes_from_every_source(tmp_path, sequences):
    for i, count in enumerate([31, 11, 1]):
        write_rows(tmp_path / f"{i}.jsonl", ids(i, [4] * count))
    found = sequences([{"files": f"{i}.jsonl"} for i in range(3)], packing="none", max_sequences=11)
    assert Counter(each["tokens"][0] for each in found) == {0: 7, 1: 3, 2: 1}


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([{"file": "a.jsonl"}], {}, "unknown key file; did you mean files?"),
        ([{"weight": 1}], {}, "a source with no files"),
        ([{"files": "a.jsonl", "weight": 0}], {}, "whose weight is 0; it must be a number above 0"),
        ([{"files": "a.jsonl", "format": "xml"}], {}, "whose format is xml"),
        ([{"files": "a.jsonl", "name": "a"}] * 2, {}, "two sources named a"),
        ([{"files": "a.jsonl", "chat": "chatml"}], {"chat": "llama3"}, "a model has one chat template"),
        ("a.jsonl", {"validation": [{"files": "a.jsonl", "weight": 2}]}, "every validation row counts once"),
    ],
)
def test_faulty_sources_are_refused(sources, options, message, refusal):
    assert message in refusal(sources, **options)


@pytest.mark.parametrize("median", [150, 400, 800])
def test_best_fit_fills_sequences_and_keeps_every_example_whole(median, tmp_path, run_preview):
    rng = random.Random(median)
    lengths = [max(2, min(2048, round(median * rng.lognormvariate(0, 0.7)))) for _ in range(1000)]
    write_rows(tmp_path / "a.jsonl", ids(1, lengths))
    options = {"packing": "documents", "sequence_length": 2048, "vocabulary": 1000}
    found = json.loads(run_preview("a.jsonl", "--json", "--count", 1000, **options).stdout)
    assert found["tokens"] / found["size"] / 2048 > 0.98
    pieces = [
        (each["tokens"][start + 1], end - start)
        for each in found["sequences"]
        for start, end in zip(each["starts"], [*each["starts"][1:], len(each["tokens"])], strict=True)
    ]
    assert sorted(pieces) == list(enumerate(lengths))
    assert max(len(each["tokens"]) for each in found["sequences"]) <= 2048
