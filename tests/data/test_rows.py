"""What becomes of rows as people write them: nothing is learnt that should not be, and nothing is dropped unsaid."""

import csv
import io
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.test_formats import json_lines, needs_parquet, table, texts_of
from data.test_instructions import CHAT, learnt, make_tokenizer, write_rows
from support.programs import trainer

QUESTIONS = [{"q": f"Question {i}?", "a": f" Answer{'!' * (i % 7)}"} for i in range(30)]
TEMPLATES = {"prompt": "{q}", "completion": "{a}"}


@pytest.mark.parametrize(
    ("rows", "options", "packing"),
    [
        (QUESTIONS, TEMPLATES, "documents"),
        (QUESTIONS, {"completion": "{q}{a}"}, "documents"),
        ([{"messages": CHAT[1:3]}] * 9, {"chat": "chatml"}, "documents"),
        ([{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}] * 40, {}, "documents"),
        ([{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}] * 40, {}, "documents"),
        (QUESTIONS, {"text_field": "q"}, "concat"),
        ([{"input_ids": [1, 2, 3]}] * 40, {}, "concat"),
        ([{"title": "A", "body": "long " * 50}], {"completion": "{title}\n{body}"}, "concat"),
    ],
)
def test_auto_packing_keeps_examples_apart_and_joins_text(rows, options, packing, tmp_path, sequences):
    write_rows(tmp_path / "a.jsonl", rows)
    options = options | {"sequence_length": 80}
    other = "concat" if packing == "documents" else "documents"
    found = sequences("a.jsonl", **options)
    assert found == sequences("a.jsonl", packing=packing, **options) != sequences("a.jsonl", packing=other, **options)


def test_no_packing_gives_each_example_a_sequence(tmp_path, sequences):
    write_rows(tmp_path / "a.jsonl", [*QUESTIONS, {"q": "unanswered", "a": ""}])
    found = sequences("a.jsonl", packing="none", **TEMPLATES)
    assert [bytes(each["tokens"][:-1]).decode() for each in found] == [row["q"] + row["a"] for row in QUESTIONS]


@pytest.mark.parametrize(
    ("row", "options", "text", "targets"),
    [
        ({"text": "<s>Hello</s>"}, {}, "<s>Hello</s>", "Hello</s>"),
        ({"text": "<s>Hello</s>\n"}, {}, "<s>Hello</s>\n", "Hello</s>\n"),
        ({"text": "Hello</s><s>Later"}, {}, "<s>Hello</s><s>Later</s>", "Hello</s><s>Later</s>"),
        ({"text": "<s>" + "Hello " * 300_000 + "</s>"}, {}, None, None),
        ({"q": "Hi", "a": "Hello"}, {"prompt": "<s>[{q}]", "completion": "{a}"}, "<s>[Hi]Hello</s>", "Hello</s>"),
        ({"q": "<s>Hi:", "a": "Hello</s>"}, TEMPLATES, "<s>Hi:Hello</s>", "Hello</s>"),
        ({"q": "Hi</s>", "a": " "}, TEMPLATES, "<s>Hi</s> </s>", " </s>"),
        ({"a": "<s>Hello"}, {"completion": "{a}"}, "<s>Hello</s>", "Hello</s>"),
        (
            {"messages": CHAT[1:]},
            {"user_template": "<s>[{content}]", "assistant_template": "{content}</s>"},
            "<s>[Hi]Hello</s><s>[Bye]Later</s>",
            "Hello</s>Later</s>",
        ),
    ],
    ids=range(9),
)
def test_a_document_has_one_bos_and_one_eos(row, options, text, targets, tmp_path, examples):
    tokenizer = make_tokenizer(tmp_path / "t")
    write_rows(tmp_path / "a.jsonl", [row])
    [found] = examples("a.jsonl", tokenizer="t", **options)
    assert found[0] == tokenizer.encode(text or row["text"], add_special_tokens=False).ids
    assert learnt(tokenizer, found[1]) == (targets or row["text"].removeprefix("<s>"))


def test_files_that_disagree_on_the_bos_get_a_warning(tmp_path, run_preview):
    (tmp_path / "a.txt").write_text("Hello")
    make_tokenizer(tmp_path / "t")
    definition = json.loads((tmp_path / "t/tokenizer.json").read_text())
    for adds in (True, False):
        (tmp_path / "t/tokenizer.json").write_text(json.dumps(definition | ({} if adds else {"post_processor": None})))
        for says in (True, False):
            (tmp_path / "t/tokenizer_config.json").write_text(json.dumps({"add_bos_token": says}))
            assert ("add_bos_token" in run_preview("a.txt", tokenizer="t").stderr) == (adds != says)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", pytest.param("a.parquet", marks=needs_parquet)])
@pytest.mark.parametrize(
    ("column", "kind"), [("completion_mask", int), ("assistant_masks", bool), ("loss_mask", float)]
)
def test_masks_say_which_tokens_are_learnt(name, column, kind, tmp_path, examples):
    rows = [{"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0], column: [*map(kind, [0, 0, 1, 1, 1])]}]
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    else:
        cells = [{key: json.dumps(value) for key, value in rows[0].items()}]
        (tmp_path / name).write_bytes(json_lines(rows) if name == "a.jsonl" else table(cells, rows[0]))
    assert examples(name) == [([5, 6, 7, 8], [-1, 7, 8, -1])]


def test_a_token_must_pass_the_labels_and_every_mask(tmp_path, examples):
    masks = {"labels": [1, -100, 3, 4, 5], "completion_mask": [1, 1, 0, 1, 1], "assistant_masks": [1, 1, 1, 0, 1]}
    write_rows(
        tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3, 4, 5], **masks}, {"input_ids": [1, 2], "loss_mask": None}]
    )
    assert [targets for _, targets in examples("a.jsonl")] == [[-1, -1, -1, 5, -1], [2, -1]]


def test_a_conversations_system_field_and_weights_are_honoured(tmp_path, run_preview):
    messages = [*CHAT[1:], CHAT[1]]
    messages[1] = messages[1] | {"weight": 0}
    messages[3] = messages[3] | {"weight": 1, "reasoning_content": "", "tool_calls": None}
    write_rows(tmp_path / "a.jsonl", [{"system": "Be brief.", "tools": [], "messages": messages}])
    forms = {f"{role}_template": role[0] + ":{content};" for role in ("system", "user", "assistant")}
    done = run_preview("a.jsonl", append_eos=False, **forms)
    assert done.stdout.endswith("s:Be brief.;u:Hi;a:Hello;u:Bye;a:⟦Later;⟧\n")
    assert "in 1 conversation the messages after the last answer" in done.stderr


def test_what_is_skipped_is_counted_with_a_cold_or_a_warm_cache(tmp_path, run_preview):
    write_rows(tmp_path / "a.jsonl", [{"text": "kept"}, *[{"text": None}] * 96, {"text": ""}, {"input_ids": []}])
    (tmp_path / "b.jsonl").write_text('{"text": NaN}\n')
    (tmp_path / "c.jsonl").touch()
    for _ in range(2):
        log = run_preview("*.jsonl").stderr
        assert "warning: data.train: skipped 99 rows with no text" in log
        assert "warning: data.train: skipped 1 file" in log
    assert "skipped 98 rows" in trainer("tokenize", "--tokenizer=bytes", tmp_path / "a.jsonl").stderr


@pytest.mark.parametrize(
    "options",
    [{"text_field": "q", **TEMPLATES}, {"messages_field": "m", **TEMPLATES}, {"split_text": "lines", **TEMPLATES}],
)
def test_a_setting_that_does_nothing_gets_a_warning(options, tmp_path, run_preview):
    write_rows(tmp_path / "a.jsonl", QUESTIONS)
    assert f"warning: data.{next(iter(options))} has no effect" in run_preview("a.jsonl", **options).stderr


def test_a_field_may_be_left_out_if_some_row_has_it(tmp_path, examples, run_preview, refusal):
    short, full = {"instruction": "Add", "output": "3"}, {"instruction": "Sum", "input": "1 2", "output": "3"}
    options = {"prompt": "{instruction}({input})", "completion": "{output}"}
    write_rows(tmp_path / "short.jsonl", [short] * 2)
    write_rows(tmp_path / "full.jsonl", [short, full])
    write_rows(tmp_path / "other.jsonl", [{"question": "Why", "output": "3"}])
    assert texts_of(examples(["short.jsonl", "full.jsonl"], **options)) == [*["Add()3"] * 3, "Sum(1 2)3"]
    assert 'short.jsonl:1: row 1 has no field "input"' in refusal("short.jsonl", **options)
    assert 'other.jsonl:1: row 1 has no field "instruction"' in refusal(["full.jsonl", "other.jsonl"], **options)
    assert "Add()⟦3" in run_preview("full.jsonl", "--validation", validation="short.jsonl", **options).stdout


def test_pythons_numbers_are_read(tmp_path, examples):
    row = {"a": float("nan"), "b": [float("inf"), -float("inf")], "c": 10**30, "text": 'NaN "Infinity" 😀'}
    write_rows(tmp_path / "a.jsonl", [row])
    assert texts_of(examples("a.jsonl")) == [row["text"]]
    assert texts_of(examples("a.jsonl", completion="{a}|{c}")) == [f"|{10**30}"]


def archive(name, content):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return out.getvalue()


ROWS = [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}]
DISGUISED = {
    "a.jsonl.00": (json_lines(ROWS), "jsonl"),
    "a.jl": (json_lines(ROWS), "jsonl"),
    "rows.txt": (b"\n" + json_lines(ROWS), "jsonl"),
    "array": (json.dumps(ROWS, indent=1).encode(), "json"),
    "a.csv.bak": (table(ROWS, ["the id", "text"]), "csv"),
    "excel.txt": (table(ROWS, ["id", "Text"], delimiter="\t"), "tsv"),
    "a.tar.gz": (archive("a.txt", b"one"), None),
    "little.txt": ("one".encode("utf-16-le"), None),
    "big.jsonl": (json_lines(ROWS).decode().encode("utf-16-be"), None),
    "large.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", None),
}


@pytest.mark.parametrize("name", DISGUISED)
def test_a_file_in_disguise_is_refused_until_its_format_is_named(name, tmp_path, refusal, examples):
    content, form = DISGUISED[name]
    (tmp_path / name).write_bytes(content)
    assert "data.format" in refusal(name)
    if form:
        assert texts_of(examples(name, format=form)) == ["one", "two"]
        assert texts_of(examples(name, format="text")) == [content.decode().replace("\r", "")]
        assert trainer("tokenize", "--tokenizer=bytes", "--format", form, tmp_path / name).stdout.count("\n") == 2


@pytest.mark.parametrize("text", ["{name} wrote", "[1] A note", "text, and more text", '{"unclosed', "text\n"])
def test_prose_is_not_taken_for_another_format(text, tmp_path, examples):
    (tmp_path / "a.md").write_text(text)
    assert texts_of(examples("a.md")) == [text]


@pytest.mark.parametrize(
    "texts",
    [['"Hello', "there"], ['"Hi," he said', "b"], ['"Open', "mid", 'a "quote"'], ['"Whole"', '5" nails']],
)
def test_a_tsv_that_only_makes_sense_as_written_is_read_so(texts, tmp_path, examples):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert texts_of(examples("a.tsv")) == texts


def test_a_tsv_with_two_readings_is_refused_at_the_line(tmp_path, refusal, examples):
    (tmp_path / "a.tsv").write_text('id\ttext\n0\tplain\n1\t"Open\n2\tshut"\n')
    assert texts_of(examples("a.tsv", format="tsv")) == ["plain", '"Open', 'shut"']
    assert texts_of(examples("a.tsv", format="csv")) == ["plain", "Open\n2\tshut"]
    assert "a.tsv:3" in refusal("a.tsv")


@pytest.mark.parametrize("seed", range(4))
def test_a_tsv_is_never_misread(seed, tmp_path, run_preview):
    """Whether a CSV library or a plain join wrote it."""
    draw = random.Random(seed)
    for trial in range(8):
        texts = ["".join(draw.choices(['"', "a", "b c"], k=3)).replace('""', '"x"') + "." for _ in range(3)]
        out = io.StringIO()
        if trial % 2:
            csv.writer(out, delimiter="\t").writerows([("id", "text"), *enumerate(texts)])
        else:
            out.write("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
        (tmp_path / f"{trial}.tsv").write_text(out.getvalue())
        [found] = json.loads(run_preview(f"{trial}.tsv", "--json").stdout)["sequences"]
        assert found["tokens"] == [token for text in texts for token in (*text.encode(), 256)]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
FAULTS = {
    "emoji.jsonl": (b'{"text": "cut \\ud83d"}', {}, r"\ud83d is a lone surrogate, half of a character"),
    "long.jsonl": (b'{"text": "' + b"a " * 10**6 + b'\\ude00"}', {}, r"\ude00 is a lone surrogate"),
    "python.jsonl": (b'{"text": "a", "b": None}', {}, '"None" is no JSON value'),
    "comma.jsonl": (b'{"text": "a", }', {}, "a comma has nothing after it"),
    "path.jsonl": (b'{"text": "C:\\data"}', {}, "starts no escape"),
    "tab.jsonl": (b'{"text": "a\tb"}', {}, "control character"),
    "colon.jsonl": (b'{"text" "a"}', {}, "a colon"),
    "twice.jsonl": (b'{"text": "a", "text": "b"}', {}, 'has the field "text" twice'),
    "title.csv": (
        b"Export of May\n\nid;text\n1;a\n",
        {},
        "title.csv:1: the header must come first, but it is on line 3",
    ),
    "title.tsv": (b"Export\t\nq\ta\n1\ta\n", TEMPLATES, "it is on line 2; remove the title"),
    "mask.jsonl": (b'{"input_ids": [1, 2], "completion_mask": [1]}', {}, 'has 2 ids but 1 values in "completion_mask"'),
    "weight.jsonl": (b'{"input_ids": [1, 2], "loss_mask": [1, 0.5]}', {}, 'has "0.5" in "loss_mask"'),
    "both.jsonl": (b'{"text": "ab", "input_ids": [1, 2, 3], "labels": [-100, -100, 3]}', {}, "set data.text_field"),
    "calls.jsonl": (json_lines([{"messages": [CHAT[1], CALL, CHAT[2]]}]), {"chat": "chatml"}, '"tool_calls"'),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_message_names_the_cause(name, tmp_path, refusal):
    content, options, message = FAULTS[name]
    (tmp_path / name).write_bytes(content)
    assert message in refusal(name, **options)
