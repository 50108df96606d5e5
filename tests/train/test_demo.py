"""The config that scripts/run.sh launches."""

from support.experiments import read_metrics
from support.programs import ON_GPU, ROOT, trainer


def test_the_demo_learns(tmp_path):
    settings = [f"--set=output={tmp_path / 'run'}", "--set=train.steps=40", "--set=train.eval_every=20"]
    trainer("launch", "--config", "configs/demo.yaml", "--ranks", 1 if ON_GPU else 2, *settings, cwd=ROOT)
    first, last = (row["eval_loss"] for row in read_metrics(tmp_path / "run", "eval_loss"))
    assert last < first < 4.5
