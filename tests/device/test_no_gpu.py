"""Either build, where no GPU can be used."""

import json
import os

import pytest
from support.programs import BIN, ON_GPU, ROOT, trainer


def demo(output, *settings, variables=(), **options):
    settings = (f"output={output}", "train.steps=3", "train.batch_size=2", "optimizer.warmup=0", *settings)
    words = [word for setting in settings for word in ("--set", setting)]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | dict(variables)
    return trainer("--config", "configs/demo.yaml", *words, cwd=ROOT, env=hidden, **options)


def test_it_trains_on_the_cpu(tmp_path):
    demo(tmp_path / "run", "data.validation=0.002")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    first, _, last = (row["loss"] for row in rows if "loss" in row)
    assert last < first


def test_asking_for_a_gpu_is_refused_with_a_remedy(tmp_path):
    message = demo(tmp_path / "run", "device=cuda", status=2).stderr
    assert "device needs a GPU" in message
    assert "set device: cpu" in message


def test_a_driver_that_is_too_old_is_named(tmp_path):
    if ON_GPU or "CUDA: not loaded" in trainer("--version").stdout:
        pytest.skip("it takes the CUDA build, with a mock for its driver")
    driver = {"LD_LIBRARY_PATH": str(BIN.parent / "mock_driver")}
    message = demo(tmp_path / "run", "device=cuda", variables=driver, status=2).stderr
    assert "the driver is for CUDA 11" in message
    assert "the oldest driver that any build runs on is 525" in message
