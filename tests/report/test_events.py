"""Event files, as TensorBoard's own readers see them."""

import json
import shutil

import pytest
from report.text_runs import read_samples, text_config
from support.experiments import read_metrics, train
from support.reruns import settings
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

TAGS = {"loss": "train/loss", "lr": "train/learning_rate", "grad_norm": "train/grad_norm", "eval_loss": "eval/loss"}


def series(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def assert_shows(events, output):
    events.Reload()
    for key, tag in TAGS.items():
        assert series(events, tag) == [(row["step"], pytest.approx(row[key])) for row in read_metrics(output, key)]
    assert [step for step, _ in series(events, "samples/1")] == [
        r["step"] for r in read_samples(output) if r["number"] == 1
    ]


def test_events_are_the_metrics_also_after_a_resume_from_an_older_checkpoint(tmp_path):
    config = text_config(tmp_path, checkpoint={"every": 3})
    output = tmp_path / "run"
    train(config, *settings("train.time_limit=0.001s"), status=75)
    shutil.copytree(output / "checkpoints", tmp_path / "early")
    train(config)
    watching = EventAccumulator(str(output / "tensorboard"), {"tensors": 0})
    assert_shows(watching, output)
    assert watching.SummaryMetadata("samples/2").plugin_data.plugin_name == "text"
    assert b"\n    </script><b>&amp;\\x1b[2J" in series(watching, "samples/2")[0][1]

    for name in ("model", "checkpoints"):
        shutil.rmtree(output / name)
    (tmp_path / "early").rename(output / "checkpoints")
    train(config, *settings("train.steps=4"))
    assert [row["step"] for row in read_metrics(output)] == [1, 2, 3, 4]
    for events in (watching, EventAccumulator(str(output / "tensorboard"), {"tensors": 0})):
        assert_shows(events, output)
        times = [event.wall_time for event in events.Tensors("train/loss")]
        assert times == sorted(times)


def test_flops_follow_the_published_formula(tmp_path):
    train(text_config(tmp_path, train={"steps": 1}))
    products = 2 * (4 * 16 * 16 + 2 * 16 * 64) + 16 * 257
    facts = json.loads((tmp_path / "run/report/facts.json").read_text())
    assert facts["flops_per_token"] == 6 * products + 6 * 2 * 48 * 16


def test_a_page_that_is_someone_else_s_is_never_replaced(tmp_path):
    config = text_config(tmp_path)
    page = tmp_path / "run/report.html"
    page.parent.mkdir()
    page.write_text("mine")
    assert "holds report.html that the trainer did not write" in train(config, status=2).stderr
    page.unlink()
    train(config, *settings("train.time_limit=0.001s"), status=75)
    page.write_text("mine")
    assert train(config).stderr.count("goes on without plots") == 1
    assert len(read_metrics(tmp_path / "run")) == 6 and page.read_text() == "mine"
