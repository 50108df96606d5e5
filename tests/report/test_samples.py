"""report.prompts, against Transformers' greedy completions."""

import pytest
import torch
from report.text_runs import read_samples, text_config
from support.adapters import load_adapter
from support.experiments import load_model, make_model, train
from support.reruns import assert_same_run, settings, unbroken

PROMPTS = ["The quick", "a", "é" * 21, "fox ", "over the lazy"]


def pretrained_config(folder, family, **sections):
    make_model(folder / "base", family, vocab_size=257, eos_token_id=256, max_position_embeddings=48)
    model = {"path": str(folder / "base"), "tokenizer": "bytes"}
    sections = {"train": {"steps": 2, "batch_size": 4, "eval_every": 1}} | sections
    return text_config(folder, model=model, report={"prompts": PROMPTS, "sample_tokens": 8}, **sections)


def completions(model):
    texts = []
    for prompt in PROMPTS:
        ids, added = list(prompt.encode()), []
        while len(added) < 8 and len(ids + added) < 48:
            if (token := int(model(torch.tensor([ids + added])).logits[0, -1].argmax())) == 256:
                break
            added.append(token)
        texts.append(bytes(added).decode(errors="replace"))
    return texts


def known(texts):
    """Decoders differ in how many replacement characters a broken sequence gets."""
    return [text.replace("\ufffd", "") for text in texts]


@pytest.mark.parametrize(
    ("family", "ranks", "sections"),
    [
        ("gptj", 2, {"parallel": {"sharding": "zero3"}, "memory": {"offload": "all"}}),
        ("gptj", 4, {"parallel": {"tensor": 2, "pipeline": 2}}),
        ("llama", 2, {"parallel": {"tensor": 2}, "lora": {"rank": 2}}),
        ("llama", 2, {"parallel": {"context": 2}, "memory": {"recompute": "full", "mlp_chunk": 8}}),
        ("gpt2", 2, {"parallel": {"pipeline": 2}, "memory": {"recompute": "full"}}),
    ],
)
def test_completions_are_those_of_transformers(tmp_path, family, ranks, sections):
    train(pretrained_config(tmp_path, family, **sections), ranks=ranks)
    run, base = tmp_path / "run", tmp_path / "base"
    samples = read_samples(run)
    assert [(row["step"], row["prompt"]) for row in samples] == [(step, text) for step in range(3) for text in PROMPTS]
    tuned = load_adapter(run / "adapter", base) if "lora" in sections else load_model(run / "model")
    for step, model in ((0, load_model(base)), (2, tuned)):
        expected = known(completions(model))
        assert len(set(expected)) > 1
        assert known(row["completion"] for row in samples if row["step"] == step) == expected


def test_samples_leave_the_result_as_it_was(tmp_path):
    changes = dict(model={"dropout": 0.1}, data={"validation": None}, memory={"offload": "optimizer"})
    config = text_config(tmp_path, **changes)
    train(config)
    assert {row["step"] for row in read_samples(tmp_path / "run")} == {0, 3, 6}
    assert_same_run(tmp_path / "run", unbroken(config, *settings("report=null")))


def test_a_prompt_that_leaves_no_room_is_refused(tmp_path):
    log = train(text_config(tmp_path, report={"prompts": ["a", "b" * 48]}), status=2).stderr
    assert "report.prompts has 48 tokens in prompt 2" in log
