"""DP-SGD's clipped sums against Transformers in float64, one record at a time."""

import json
import random

import pytest
from support.experiments import FAMILIES, LENGTH, VOCABULARY, load_model, make_model, mean_loss, train, write_config
from support.programs import trainer

RATE = 1024.0
CASES = [(family, ("defer", "keep")[i % 2], 1, {}) for i, family in enumerate(FAMILIES)] + [
    ("llama", "defer", 4, {"tensor": 2, "pipeline": 2}),
    ("gpt2", "keep", 4, {"sharding": "zero3", "pipeline": 2}),
    ("gptj", "keep", 3, {"sharding": "zero3"}),
    ("neox", "defer", 4, {"sharding": "zero2", "tensor": 2}),
]


def make_records(path, count=9):
    """Few distinct ids, so that a record repeats them. One record is too long."""
    generator = random.Random(3)
    lengths = [2, LENGTH + 5] + [generator.randint(3, LENGTH) for _ in range(count - 2)]
    records = [[generator.randrange(1, VOCABULARY, 7) for _ in range(length)] for length in lengths]
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in records))
    return [ids[:LENGTH] for ids in records]


def gradient_of(model, record):
    model.zero_grad()
    mean_loss(model, [record]).backward()
    gradient = {name: p.grad.clone() for name, p in model.named_parameters()}
    return gradient, float(sum(g.square().sum() for g in gradient.values()).sqrt())


@pytest.mark.parametrize(("family", "method", "ranks", "parallel"), CASES)
def test_clipped_sums_match_autograd(tmp_path, family, method, ranks, parallel):
    """The batch is the whole data set, so that every record is drawn, and the median record is just not clipped."""
    model = load_model(make_model(tmp_path / "base", family))
    records = make_records(tmp_path / "train.jsonl")
    gradients = [gradient_of(model, record) for record in records]
    clip_norm = sorted(norm for _, norm in gradients)[len(records) // 2]
    config = write_config(
        tmp_path,
        train={"steps": 1, "batch_size": len(records), "micro_batch_size": 2},
        optimizer={"name": "sgd", "lr": RATE},
        privacy={"noise_multiplier": 1e-9, "clip_norm": clip_norm, "method": method},
        parallel=parallel,
    )
    train(config, ranks=ranks)
    after = dict(load_model(tmp_path / "run/model").named_parameters())
    for name, before in model.named_parameters():
        expected = sum(gradient[name] * min(1, clip_norm / norm) for gradient, norm in gradients) / len(records)
        error = ((before - after[name]) / RATE - expected).abs().max() / expected.abs().max().clamp(min=1e-3)
        assert error < 1e-4, name


@pytest.mark.parametrize(
    ("setting", "blamed"),
    [("parallel.reduce_dtype=bf16", "parallel.reduce_dtype"), ("train.precision=fp16", "privacy.method")],
)
def test_roundings_that_could_exceed_the_clip_norm_are_refused(tmp_path, setting, blamed):
    make_model(tmp_path / "base", "gptj")
    config = write_config(tmp_path, privacy={"epsilon": 8, "method": "defer"})
    assert blamed in trainer("plan", "--config", config, "--set", setting, status=2).stderr


@pytest.mark.parametrize(("length", "method"), [(64, "defer"), (4096, "keep")])
def test_the_planner_defers_short_records_and_keeps_long_ones(tmp_path, length, method):
    shape = {"path": None, "family": "gptj", "layers": 4, "hidden": 512, "heads": 4, "vocabulary": 999, "context": 4096}
    config = write_config(tmp_path, model=shape, data={"sequence_length": length}, privacy={"epsilon": 8})
    plan = json.loads(trainer("plan", "--config", config, "--device", "cpu", "--json").stdout)
    assert plan["config"]["privacy"]["method"] == method
