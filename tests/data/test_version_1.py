"""data.version 1 gives the very sequences that runs which recorded no version were trained on."""

import json

import pytest
from data.test_instructions import CHAT, write_rows

EOS = "<|endoftext|>"
TEXTS = [{"text": f"Document {i} {'x' * (i % 9)}{EOS}"} for i in range(60)]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
# From the files and the data section to the fingerprints that such runs hold, of data.train and data.validation.
CASES = {
    "split": (
        {"a.jsonl": TEXTS},
        {"validation": 0.1},
        "881dd8649dff57e48698d36246b61f7b d7f8e0672f0484c8f2a1cfb68a9c99d3",
    ),
    "packed": (
        {"a.jsonl": TEXTS},
        {"validation": 0.1, "packing": "documents"},
        "997cfc4df323f33850f3f8239dded7ca 420cc44fe7dc20e273a0506e57d9056a",
    ),
    "globs": (
        {"a.jsonl": TEXTS[:9], "v.jsonl": TEXTS[9:]},
        {"train": ["*.jsonl", "a*"], "validation": "v.jsonl"},
        "6e4a58a59333c25ab294da0153d3989c a84b51f9a2dcd474a638cff735b03958",
    ),
    "masks": (
        {
            "a.jsonl": [
                {"input_ids": [1, 2, i], "completion_mask": [0, 0, 1], "labels": [1, -100, i]} for i in range(50)
            ]
        },
        {"validation": 0.3},
        "ff1846d483f64b2aec06c175545f69ee d8d791ca1916cd101409d57d3b3540ff",
    ),
    "template": (
        {"a.jsonl": TEXTS},
        {"prompt": "{text}", "completion": "{text}", "validation": 0.2},
        "2b17af57dd36270deaeb33df36334164 fc9efa3e05571a58fdfd00db49e34323",
    ),
    "chat": (
        {"a.jsonl": [{"system": "S", "messages": [CHAT[1], CALL, CHAT[2] | {"weight": 0}]}] * 3},
        {"chat": "chatml", "validation": 0.2},
        "6d6f34b7c89aa1ece2a521566fb99641 c54504b5e1fe7a557df470ad351b1098",
    ),
    "readers": (
        {
            "a.jl": TEXTS,
            "a.tsv": 'id\ttext\n1\t"Open\n2\tshut"\n',
            "a.txt": "a\0b",
            "a.json": '{"text": "first", "text": "second"}',
        },
        {"train": "a.*", "validation": "a.tsv"},
        "0b56f755af074128996eb96ef89d0ca9 e9021f35f8a41fce317d8a30e320625e",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fingerprints(name, tmp_path, run_preview):
    files, data, expected = CASES[name]
    for file, content in files.items():
        (tmp_path / file).write_text(content) if isinstance(content, str) else write_rows(tmp_path / file, content)
    data = {"train": "a.jsonl", "packing": "concat", "sequence_length": 32, "version": 1} | data
    train = data.pop("train")
    found = [json.loads(run_preview(train, "--json", *flags, **data).stdout) for flags in ([], ["--validation"])]
    assert " ".join(each["fingerprint"] for each in found) == expected
