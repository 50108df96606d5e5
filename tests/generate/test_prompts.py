"""trainer generate on files of prompts, on several ranks, in NF4, and with generation_config.json."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.adapters import make_adapter
from support.experiments import load_model, make_model
from support.programs import DEVICE, mpirun, trainer

FLAGS = ("--tokenizer", "bytes", "--device", DEVICE, "--precision", "fp32")
CONTEXT = 48


def byte_model(folder, family, **changes):
    return make_model(folder, family, vocab_size=257, eos_token_id=256, max_position_embeddings=CONTEXT, **changes)


def write_prompts(path, texts):
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


def uneven_texts(count):
    """Some begin as an earlier one does, which a slot's cache then holds."""
    rng, texts = random.Random(0), ["a"]
    while len(texts) < count:
        start = rng.choice(texts)[: rng.choice([0, 5, CONTEXT])]
        texts.append((start + "".join(rng.choices("abcdefgh", k=rng.randrange(1, 40))))[: CONTEXT - 1])
    return texts


def generate(model, prompts, *flags, ranks=1, **options):
    arguments = ("generate", "--model", model, "--prompts", prompts, *FLAGS, *flags)
    return trainer(*arguments, **options) if ranks == 1 else mpirun(ranks, "trainer", *arguments, **options)


def rows(*arguments, **options):
    return [json.loads(line) for line in generate(*arguments, **options).stdout.splitlines()]


def tokens(*arguments, **options):
    return [row["tokens"] for row in rows(*arguments, **options)]


def each_alone(model, texts, count, **options):
    added = []
    for text in texts:
        ids = torch.tensor([list(text.encode())])
        found = model.generate(ids, max_new_tokens=min(count, CONTEXT - len(text)), pad_token_id=256, **options)
        added.append(found[0, len(text) :].tolist())
    return added


@pytest.mark.parametrize(("family", "ranks", "tensor"), [("gpt2", 3, 1), ("mistral", 4, 2)])
def test_any_batch_on_any_ranks_gives_the_tokens_of_transformers(tmp_path, family, ranks, tensor):
    base, texts = byte_model(tmp_path / "base", family, num_hidden_layers=3), uneven_texts(50)
    prompts, model = write_prompts(tmp_path / "prompts.jsonl", texts), load_model(base)
    common = each_alone(model, texts[:1], 3)[0][-1]
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, common]}))
    expected = each_alone(model, texts, 6, eos_token_id=[256, common])
    assert len(set(map(len, expected))) > 2
    found = rows(base, prompts, "--max-tokens", 6)
    assert [row["prompt_tokens"] for row in found] == [list(text.encode()) for text in texts]
    assert [row["tokens"] for row in found] == expected
    assert [row["ended"] for row in found] == [ids[-1] in (256, common) for ids in expected]
    assert rows(base, prompts, "--max-tokens", 6, "--batch-size", 3) == found
    assert rows(base, prompts, "--max-tokens", 6, "--batch-size", 21, "--tensor", tensor, ranks=ranks) == found


def test_nf4_gives_the_tokens_of_the_rounded_weights(tmp_path):
    base, texts = byte_model(tmp_path / "base", "llama", hidden_size=64, intermediate_size=128), uneven_texts(6)
    prompts = write_prompts(tmp_path / "prompts.jsonl", texts)
    adapter = make_adapter(tmp_path / "adapter", base)
    weights = adapter / "adapter_model.safetensors"
    save_file({name: 0 * tensor for name, tensor in load_file(weights).items()}, weights)
    trainer("export", "--from", adapter, "--to", tmp_path / "rounded", "--merge", "--lora-base", "nf4")
    expected = each_alone(load_model(tmp_path / "rounded"), texts, 8)
    assert expected != each_alone(load_model(base), texts, 8)
    assert tokens(base, prompts, "--max-tokens", 8, "--nf4") == expected


def test_generation_config_gives_the_defaults(tmp_path):
    base = byte_model(tmp_path / "base", "llama")
    model, file, texts = load_model(base), base / "generation_config.json", uneven_texts(4)
    prompts = write_prompts(tmp_path / "prompts.jsonl", texts)
    file.write_text(json.dumps({"repetition_penalty": 5.0, "temperature": 9.0, "num_beams": 2}))
    plain, penalised = each_alone(model, texts, 30), each_alone(model, texts, 30, repetition_penalty=5.0)
    assert tokens(base, prompts, "--max-tokens", 30) == penalised != plain
    assert tokens(base, prompts, "--max-tokens", 30, "--no-generation-config") == plain
    assert "Not applied from generation_config.json" in generate(base, prompts, "--max-tokens", 1).stderr

    write_prompts(prompts, ["abc"] * 2000)
    ids = torch.tensor([list(b"abc")])
    for settings in ({"temperature": 0.4}, {"top_k": 12, "top_p": 0.6}, {"top_k": 0, "min_p": 0.4}):
        file.write_text(json.dumps({"do_sample": True, **settings}))
        config = transformers.GenerationConfig.from_pretrained(base)
        config.update(max_new_tokens=1, output_scores=True, return_dict_in_generate=True, pad_token_id=256)
        expected = model.generate(ids, config).scores[0][0].softmax(0)
        drawn = tokens(base, prompts, "--max-tokens", 1)
        shares = torch.tensor(drawn).flatten().bincount(minlength=257) / len(drawn)
        assert not shares[expected == 0].any() and shares[expected > 0.005].all()
        assert (shares - expected).abs().max() < 0.04
    assert tokens(base, prompts, "--max-tokens", 1, "--batch-size", 7) == drawn
    assert tokens(base, prompts, "--max-tokens", 1, "--temperature", 0) == each_alone(model, ["abc"], 1) * 2000
    file.write_text('{\n"do_sample": true,\n"top_p": 7}')
    assert "generation_config.json:3: top_p is 7" in generate(base, prompts, status=2).stderr


def test_prompts_come_in_any_format_and_a_bad_row_is_named(tmp_path):
    base = byte_model(tmp_path / "base", "gptj")
    expected = tokens(base, write_prompts(tmp_path / "clean.jsonl", ["ab, c", "é"]), "--max-tokens", 4)
    for name, content in {
        "lines.txt": "\ufeffab, c\r\n\r\né",
        "table.csv": '\ufeffid,Prompt\r\n1,"ab, c"\r\n\r\n2,é\r\n',
        "list.json": '[{"prompt": "ab, c"}, {"prompt": "\\u00e9"}]',
    }.items():
        (tmp_path / name).write_bytes(content.encode())
        assert tokens(base, tmp_path / name, "--max-tokens", 4) == expected

    good = '{"prompt": "a"}\n\n'
    for content, complaint in {
        "\n": "has no row 1",
        good + '{"prompt": "a"': ":3: row 2",
        good + '{"text": "a"}': ':3: row 2 has no field "prompt"',
        good + '{"prompt": 7}': ":3: row 2 has a number",
        good + '{"prompt": " "}': ":3: row 2 has an empty prompt",
        good + json.dumps({"prompt": "a" * CONTEXT}): ":3: row 2 has 48 tokens, which leaves no room",
    }.items():
        (tmp_path / "bad.jsonl").write_text(content)
        done = generate(base, tmp_path / "bad.jsonl", status=2)
        assert complaint in done.stderr and "bad.jsonl" in done.stderr and not done.stdout
    assert "row 2 has 48 tokens" in generate(base, tmp_path / "bad.jsonl", ranks=2, status=2).stderr
    (tmp_path / "rows.txt").write_text(good)
    assert "name it .jsonl" in generate(base, tmp_path / "rows.txt", status=2).stderr
    assert "--tensor is 2" in generate(base, tmp_path / "lines.txt", "--tensor", 2, status=2).stderr
