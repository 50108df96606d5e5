"""Templates, conversations and special tokens, against Hugging Face tokenizers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.programs import BIN
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

MESSAGES = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "Later")]
CHAT = [{"role": role, "content": content} for role, content in MESSAGES]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_tokenizer(folder, eos="</s>", text="Be brief. Hello Later user assistant system"):
    """A small BPE that adds a BOS."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": eos}))
    return tokenizer


def learnt(tokenizer, targets):
    return tokenizer.decode([target for target in targets if target >= 0], skip_special_tokens=False)


def test_a_long_document_has_the_ids_of_the_whole_and_one_bos(tmp_path, examples):
    text = "".join(f"Hello{' ' * (i % 5)}Later, user {i}.\n" for i in range(50_000))
    (tmp_path / "a.txt").write_text(text)
    write_rows(tmp_path / "a.jsonl", [{"text": text}, {"text": "Hello"}])
    for words in ["Hello Later", "user   user"]:  # the cache tells the two tokenizers apart
        tokenizer = make_tokenizer(tmp_path / "t", text=words)
        long, short = ([*tokenizer.encode(each).ids, 1] for each in (text, "Hello"))
        assert [tokens for tokens, _ in examples(["a.txt", "a.jsonl"], tokenizer="t")] == [long, long, short]


def test_only_completions_and_their_eos_are_targets(public_data, run_preview, examples):
    path = public_data / "instruct/seed_tasks.jsonl"
    tokenizer = Tokenizer.from_file(str(public_data / "tokenizers/gpt2/tokenizer.json"))
    expected = []
    for row in map(json.loads, path.read_text().splitlines()):
        prompt = f"{row['instruction']}\n{row['instances'][0]['input']}\nAnswer:"
        tokens = [*tokenizer.encode(f"{prompt} {row['instances'][0]['output']}").ids, 50256]
        given = len(tokenizer.encode(prompt).ids)
        expected.append((tokens, [-1] * (given - 1) + tokens[given:] + [-1]))
    options = {"prompt": "{instruction}\n{instances.0.input}\nAnswer:", "completion": " {instances[0].output}"}
    options |= {"tokenizer": public_data / "tokenizers/gpt2", "packing": "documents"}
    assert examples(str(path), **options) == expected

    long = [targets for tokens, targets in expected if len(tokens) > 128]
    emptied = sum(max(targets[:127]) < 0 for targets in long)
    warning = run_preview(str(path), sequence_length=128, **options).stderr
    assert f"truncated {len(long)} of {len(expected)} examples to 128 tokens" in warning
    assert f"leaves {emptied} with no target" in warning


def test_a_prompt_keeps_its_ids_where_a_token_would_straddle(tmp_path, examples):
    tokenizer = make_tokenizer(tmp_path / "t")
    write_rows(tmp_path / "a.jsonl", [{"q": "Say ", "a": "Hello"}])
    [(tokens, targets)] = examples("a.jsonl", tokenizer="t", prompt="{q}", completion="{a}")
    assert tokens == [*tokenizer.encode("Say ").ids, *tokenizer.encode("Hello").ids[1:], 1]
    assert learnt(tokenizer, targets) == "Hello</s>"


def test_fields_are_filled_once_and_empty_completions_skipped(tmp_path, run_preview):
    rows = [{"a.b": "{n}\x1b[2J", "n": 3, "m": None, "l": [1, "x"]}, {"a.b": "", "n": 1, "m": None, "l": ""}]
    write_rows(tmp_path / "a.jsonl", rows)
    done = run_preview("a.jsonl", prompt="{{{a.b}}} {N}{m.deep}=", completion="{l}.", append_eos=False)
    assert done.stdout.endswith('{{n}\\x1b[2J} 3=⟦[1,"x"].⟧\n')
    assert "skipped 1 row with no completion" in done.stderr


def chatml(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def llama3(role, content):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>"


@pytest.mark.parametrize(
    ("form", "eos", "added", "targets"),
    [
        (chatml, "</s>", [1], "Hello<|im_end|>\nLater<|im_end|>\n</s>"),
        (chatml, "<|im_end|>", [], "Hello<|im_end|>\nLater<|im_end|>\n"),
        (llama3, "<|eot_id|>", [], "Hello<|eot_id|>Later<|eot_id|>"),
    ],
)
def test_presets(form, eos, added, targets, tmp_path, examples):
    tokenizer = make_tokenizer(tmp_path / "t", eos)
    write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}])
    [found] = examples("a.jsonl", tokenizer="t", chat=form.__name__)
    assert found[0] == tokenizer.encode("".join(form(*message) for message in MESSAGES)).ids + added
    assert learnt(tokenizer, found[1]) == targets


def test_role_templates_and_sharegpt_names(tmp_path, run_preview):
    turns = [
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "Yes"},
        {"from": "human", "value": "unanswered"},
    ]
    write_rows(tmp_path / "a.jsonl", [{"conversations": turns}])
    options = {"messages_field": "conversations", "user_template": "U: {content}\n", "append_eos": False}
    assert run_preview("a.jsonl", assistant_template="A: {content};", **options).stdout.endswith("U: Hi\nA: ⟦Yes;⟧\n")
    shown = run_preview("a.jsonl", chat="chatml", **options).stdout
    assert shown.endswith("U: Hi\n<|im_start|>assistant\n⟦Yes<|im_end|>\n⟧\n")


@pytest.mark.skipif(not (BIN / "libtrainer_parquet.so").exists(), reason="built without Parquet")
def test_nested_parquet_equals_json(tmp_path, examples):
    rows = [{"id": i, "messages": CHAT[i:]} for i in range(3)]
    write_rows(tmp_path / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for options in [{"chat": "chatml"}, {"prompt": "{id}", "completion": "{messages.1.content}"}]:
        assert examples("a.parquet", **options) == examples("a.jsonl", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{q}"}, "data.prompt is set without data.completion"),
        ({"completion": "q"}, "names no field"),
        ({"completion": "{q"}, "data.completion has a brace that encloses no field"),
        ({"completion": "{q}", "chat": "chatml"}, "cannot be combined"),
        ({"completion": "{messages.0.text}"}, 'a.jsonl:1: row 1 has no field "messages.0.text": "0" has "role" and'),
        ({"completion": "{messages.9}"}, '"messages" is a list of 5'),
        ({"chat": "auto", "version": 1}, "data.version 1 has only chatml"),
        ({"user_template": "{content}"}, "data.assistant_template is missing"),
        ({"assistant_template": "{text}"}, "must hold {content} once"),
        ({"assistant_template": "{content}"}, 'has the role "system", but there are templates only for assistant'),
        ({"prompt": "{q}", "completion": "{q}", "packing": "documents", "sequence_length": 4}, "no token to predict"),
    ],
)
def test_faulty_templates_are_refused(options, message, tmp_path, refusal):
    write_rows(tmp_path / "a.jsonl", [{"q": "question", "messages": CHAT}])
    assert message in refusal("a.jsonl", **options)


def test_preview_shows_ids_without_a_tokenizer_and_the_validation_set(tmp_path, run_preview):
    write_rows(tmp_path / "v.jsonl", [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    shown = run_preview("missing.txt", "--validation", validation="v.jsonl", packing="documents").stdout
    assert shown.endswith("5 tokens, 3 targets\n 1 ⟦ 2 3 ⟧\n--- attention and positions start afresh\n 4 ⟦ 5 ⟧\n")
