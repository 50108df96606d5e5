"""Runs whose output is on a small disk."""

import json

import pytest
from support.mounts import mounted, needs_mounts
from support.programs import trainer

# 805,000 parameters: the result takes 1.5 MiB in bf16, and a checkpoint 9.2 MiB, or 4.6 MiB with bf16 state.
CONFIG = """
output: disk/run
device: cpu
model: {family: gpt2, layers: 1, hidden: 256, heads: 2, vocabulary: 50, context: 8}
data: {train: data.jsonl, append_eos: false}
train: {steps: 1, batch_size: 1, precision: bf16}
"""
NEVER = "checkpoint.every=never"
WARNING = "holds the result but not a checkpoint of 9.2"


@needs_mounts
@pytest.mark.parametrize(
    ("mebibytes", "settings", "status", "message"),
    [
        (8, [], 2, "checkpoints of 9.2"),
        (8, ["optimizer.state=bf16"], 0, None),
        (4, ["optimizer.state=bf16"], 2, "checkpoints of 4.6"),
        (4, [NEVER], 0, WARNING),
        (4, [NEVER, "train.time_limit=1h"], 2, "checkpoints of 9.2"),
        (1, [NEVER], 2, "needs 1.54 MiB for the result"),
        (12, [NEVER], 0, None),
        # What is offloaded, 7.7 MiB, counts once.
        (12, [NEVER, "memory={offload: optimizer, offload_path: disk/offload}"], 0, WARNING),
    ],
)
def test_a_run_is_refused_only_if_what_it_plans_to_write_does_not_fit(tmp_path, mebibytes, settings, status, message):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run.yaml").write_text(CONFIG)
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": list(range(16))}))
    disk = mounted("-t", "tmpfs", "-o", f"size={mebibytes}m", "small", tmp_path / "disk")
    arguments = (f"--set={setting}" for setting in settings)
    errors = trainer("--config=run.yaml", *arguments, launcher=disk, cwd=tmp_path, status=status).stderr
    assert errors.count("on a disk with") == bool(message)
    assert not message or message in errors
