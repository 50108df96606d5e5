"""Either build, where no GPU can be used."""

import json
import os

from support.programs import ROOT, trainer


def demo(output, *settings, **options):
    settings = (f"output={output}", "train.steps=3", "train.batch_size=2", "optimizer.warmup=0", *settings)
    words = [word for setting in settings for word in ("--set", setting)]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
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
