"""DPO and ORPO against their formulas in float64 and against TRL, and what a run keeps of its reference."""

import copy
import json
import math
import shutil

import pytest
import torch
from support.adapters import load_adapter, make_adapter
from support.experiments import evaluate, load_model, read_metrics, train
from support.pairs import LENGTH, as_messages, make_base, pairs_config, sides_of, text_pairs, write_pairs
from torch.nn.functional import logsigmoid

BETA, RATE, BATCH = 0.3, 0.02, 3
SGD = {"name": "sgd", "lr": RATE, "schedule": "constant"}
REFERENCE = "reference-scores.bin"


def log_probabilities(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def figures_of(model, reference, tokenizer, pairs, preference):
    """The means over the pairs, by their names in metrics.jsonl."""
    rows = []
    for prompt, sides in (sides_of(tokenizer, pair) for pair in pairs):
        whole = [log_probabilities(model, ids) for ids in sides]
        answers = [each[prompt - 1 :] for each in whole]
        if preference["loss"] == "dpo":
            before = [log_probabilities(reference, ids)[prompt - 1 :].sum().detach() for ids in sides]
            rewards = [BETA * (now.sum() - then) for now, then in zip(answers, before, strict=True)]
            loss = -logsigmoid(rewards[0] - rewards[1])
        else:
            rewards = [BETA * each.mean() for each in answers]
            odds = [each.mean() - torch.log1p(-each.mean().exp()) for each in answers]
            learnt = whole[0] if preference.get("prompt_loss", True) else answers[0]
            loss = -learnt.mean() - BETA * logsigmoid(odds[0] - odds[1])
        rows.append(
            {
                "loss": loss,
                "reward_accuracy": (rewards[0] > rewards[1]).double(),
                "reward_margin": rewards[0] - rewards[1],
            }
            | {"chosen_reward": rewards[0], "rejected_reward": rewards[1]}
            | {"chosen_logp": answers[0].sum(), "rejected_logp": answers[1].sum()}
        )
    return {key: torch.stack([row[key] for row in rows]).mean() for key in rows[0]}


def assert_figures(found, expected, prefix=""):
    for key, value in expected.items():
        # The reference's own margins are zero, but for rounding.
        if key != "reward_accuracy" or expected["reward_margin"] != 0:
            assert found[prefix + key] == pytest.approx(value.item(), rel=1e-4, abs=1e-4), key


def assert_same_updates(start, found, expected):
    for (name, before), ours, theirs in zip(
        start.named_parameters(), found.parameters(), expected.parameters(), strict=True
    ):
        assert (ours - theirs).abs().max() <= 1e-3 * (theirs - before).abs().max() + 1e-6, name


@pytest.mark.parametrize(
    ("family", "preference", "form", "has_adapter"),
    [
        ("mistral", {"loss": "dpo"}, dict, False),
        ("llama", {"loss": "dpo"}, as_messages, True),
        ("gpt2", {"loss": "orpo"}, as_messages, False),
        ("neox", {"loss": "orpo", "prompt_loss": False}, dict, True),
    ],
)
def test_steps_and_evaluations_follow_the_formulas(tmp_path, family, preference, form, has_adapter):
    tokenizer = make_base(tmp_path, family)
    pairs, held_out = ([form(pair) for pair in text_pairs(count, seed)] for count, seed in ((3 * BATCH - 1, 0), (5, 1)))
    start = make_adapter(tmp_path / "adapter", tmp_path / "base") if has_adapter else tmp_path / "base"
    config = pairs_config(
        tmp_path,
        pairs,
        model={"path": str(start)},
        data={"validation": write_pairs(tmp_path / "held-out.jsonl", held_out)},
        train={"batch_size": BATCH, "micro_batch_size": 2, "clip_norm": 0},
        optimizer=SGD,
        memory={"logits": "16KiB"},
        preference=preference | {"beta": BETA},
    )
    train(config)

    def load(folder):
        return load_adapter(folder, tmp_path / "base") if has_adapter else load_model(folder)

    model, reference = load(start), load(start)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
    for first, row in zip(range(0, len(pairs), BATCH), read_metrics(tmp_path / "run"), strict=True):
        figures = figures_of(model, reference, tokenizer, pairs[first : first + BATCH], preference)
        assert_figures(row, figures)
        optimizer.zero_grad()
        figures["loss"].backward()
        optimizer.step()
    assert_same_updates(reference, load(tmp_path / "run" / ("adapter" if has_adapter else "model")), model)
    figures = figures_of(model, reference, tokenizer, held_out, preference)
    assert_figures(read_metrics(tmp_path / "run", "eval_loss")[-1], figures, "eval_")
    assert_figures(evaluate(config), figures)
    assert "Validation reward accuracy" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(("loss", "form"), [("dpo", dict), ("dpo", as_messages), ("orpo", dict)])
def test_losses_and_updates_match_trl(tmp_path, loss, form):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = make_base(tmp_path)
    pairs = [form(pair) for pair in text_pairs(3 * BATCH)]
    steps = {"batch_size": BATCH, "clip_norm": 0}
    train(pairs_config(tmp_path, pairs, train=steps, optimizer=SGD, preference={"loss": loss, "beta": BETA}))

    start = load_model(tmp_path / "base", torch.float32)
    arguments = dict(output_dir=tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    arguments |= dict(optim="sgd", learning_rate=RATE, lr_scheduler_type="constant", max_grad_norm=0, logging_steps=1)
    arguments |= dict(beta=BETA, max_length=LENGTH, num_train_epochs=1, train_sampling_strategy="sequential")
    # TRL's ORPO averages cross-entropy over a micro-batch's tokens, so only one pair at a time gives the mean of pairs.
    arguments |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=BATCH)
    inputs = dict(
        model=copy.deepcopy(start), train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )
    if loss == "dpo":
        peer = trl.DPOTrainer(args=trl.DPOConfig(**arguments), ref_model=copy.deepcopy(start), **inputs)
    else:
        orpo = pytest.importorskip("trl.experimental.orpo")
        peer = orpo.ORPOTrainer(args=orpo.ORPOConfig(**arguments), **inputs)
    peer.train()
    for ours, theirs in zip(read_metrics(tmp_path / "run"), peer.state.log_history[:-1], strict=True):
        for key, name in {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}.items():
            assert ours[key] == pytest.approx(theirs[name], rel=1e-4, abs=1e-4), key
    assert_same_updates(start, load_model(tmp_path / "run/model", torch.float32), peer.model)


def losses_of(output):
    return [row["loss"] for row in read_metrics(output)]


def test_a_run_scores_each_pair_once_and_resumes_on_any_layout(tmp_path):
    make_base(tmp_path)
    steps = {"steps": 2, "batch_size": 4}
    config = pairs_config(tmp_path, text_pairs(20), train=steps, optimizer=SGD, checkpoint={"every": 1})
    run, scoring = tmp_path / "run", "Scoring the pairs"
    train(config, "--set=train.steps=8", f"--set=output={tmp_path / 'whole'}")
    expected = losses_of(tmp_path / "whole")
    assert expected[0] == pytest.approx(math.log(2), abs=1e-5)

    # A stop keeps what has been scored, so a job with a short limit still gets on.
    assert scoring in train(config, "--set=train.time_limit=0.001s", status=75).stderr
    first_batch = (run / REFERENCE).stat().st_size
    train(config)
    assert first_batch < (run / REFERENCE).stat().st_size < (tmp_path / "whole" / REFERENCE).stat().st_size
    # A longer run meets more pairs, which the starting weights must score, and not the checkpoint's.
    assert scoring in train(config, "--set=train.steps=5", "--set=parallel.pipeline=2", ranks=2).stderr
    assert scoring not in train(config, "--set=train.steps=6").stderr
    damaged = bytearray((run / REFERENCE).read_bytes())
    damaged[-1] ^= 1
    (run / REFERENCE).write_bytes(damaged)
    assert scoring in train(config, "--set=train.steps=8").stderr
    assert losses_of(run) == pytest.approx(expected, rel=1e-4)

    # Another model's scores are not taken, though the pairs are the same.
    shutil.rmtree(run)
    run.mkdir()
    shutil.copy(tmp_path / "whole" / REFERENCE, run)
    make_base(tmp_path, "qwen3")
    train(config)
    assert losses_of(run)[0] == pytest.approx(math.log(2), abs=1e-5)
    train(config, "--restart", "--set=preference.loss=orpo")
    assert not (run / REFERENCE).exists()


def test_a_private_pair_is_clipped_as_one_record_and_leaves_nothing_behind(tmp_path):
    tokenizer = make_base(tmp_path)
    pairs = text_pairs(6)
    rows = [*pairs, pairs[0] | {"prompt": "why " * LENGTH}, pairs[1] | {"rejected": pairs[1]["chosen"]}]
    model, reference = load_model(tmp_path / "base"), load_model(tmp_path / "base")
    clip_norm = 12
    privacy = {"noise_multiplier": 1e-6, "clip_norm": clip_norm, "delta": 1e-3}
    steps = {"steps": 1, "batch_size": len(rows)}  # so that every record is drawn
    config = pairs_config(tmp_path, rows, train=steps, optimizer=SGD, privacy=privacy, preference={"beta": BETA})
    said = train(config, "--set=parallel.sharding=zero3", ranks=2).stderr
    said += train(config, "--set=train.steps=2").stderr

    norms = []
    for _ in range(2):
        gradients = [
            torch.autograd.grad(
                figures_of(model, reference, tokenizer, [pair], {"loss": "dpo"})["loss"], model.parameters()
            )
            for pair in pairs
        ]
        for gradient in gradients:
            norms.append(torch.cat([part.flatten() for part in gradient]).norm().item())
            for parameter, part in zip(model.parameters(), gradient, strict=True):
                parameter.data -= RATE / len(rows) * min(1, clip_norm / norms[-1]) * part
    assert min(norms) < clip_norm < max(norms)
    assert_same_updates(reference, load_model(tmp_path / "run/model"), model)
    assert not list((tmp_path / "run").rglob("*reference*"))
    assert not any(word in said for word in ("equal", "truncated", "skipped", "batches"))
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert {key for line in lines for key in json.loads(line)} == {"step", "lr", "epsilon"}
