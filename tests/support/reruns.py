"""Runs of a tiny new model that are interrupted and taken up again."""

import contextlib
import subprocess
import time
from pathlib import Path

from safetensors.torch import load_file
from support.experiments import LENGTH, VOCABULARY, make_blocks, read_metrics, train, write_config
from support.programs import BIN

MODEL = dict(path=None, family="gptj", layers=2, hidden=16, heads=2, context=LENGTH, vocabulary=VOCABULARY)
ONE_STEP = ("--set", "train.time_limit=0.001s")
ENDLESS = {"steps": 10**6}


def tiny_config(folder, **sections):
    """Seven steps over five shuffled blocks, so that two epochs end on the way, each with a short batch."""
    make_blocks(folder / "train.jsonl", 5 * LENGTH)
    make_blocks(folder / "validation.jsonl", LENGTH, seed=1)
    defaults = {
        "model": MODEL,
        "data": {"shuffle": True},
        "train": {"steps": 7, "batch_size": 2},
        "optimizer": {"lr": 0.01},
    }
    return write_config(folder, **sections | {name: part | sections.get(name, {}) for name, part in defaults.items()})


def settings(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def unbroken(config, *arguments, **options):
    """Trains into a folder of its own, and returns that."""
    output = config.parent / "unbroken"
    train(config, *settings(f"output={output}"), *arguments, **options)
    return output


def weights(output):
    return load_file(next(output.glob("model/model.safetensors"), output / "adapter/adapter_model.safetensors"))


def history(output):
    """What metrics.jsonl says, without the timings."""
    kept = ("step", "loss", "grad_norm", "lr", "tokens", "loss_scale", "skipped", "eval_loss")
    return [{key: row[key] for key in kept if key in row} for row in read_metrics(output, "step")]


def assert_same_run(output, expected):
    assert history(output) == history(expected)
    ours, theirs = weights(output), weights(expected)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


def checkpoints(output):
    """All that the folder of checkpoints holds, hidden or not."""
    return sorted(path.name for path in (output / "checkpoints").glob("*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def steps_logged(output):
    path = output / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


@contextlib.contextmanager
def running(config, *arguments, launcher=(), steps=2):
    """A job that has taken some steps. Its log is config.parent / "log"."""
    log = config.parent / "log"
    with log.open("w") as file:
        process = subprocess.Popen([*launcher, BIN / "trainer", *arguments, "--config", config], stderr=file)
    try:
        wait_until(lambda: process.poll() is not None or steps_logged(config.parent / "run") >= steps)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        process.wait(60)


def rank_process(mpirun, rank):
    """The id of one of mpirun's children."""
    lists = Path(f"/proc/{mpirun.pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    mark = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    return next(child for child in children if mark in Path(f"/proc/{child}/environ").read_bytes().split(b"\0"))
