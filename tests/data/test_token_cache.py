"""A damaged token cache is never trained on, and an interrupted build leaves nothing."""

import json
import random
import resource
import signal
import subprocess
import time

import pytest
from data.test_instructions import write_rows
from support.programs import BIN, DEVICE, mpirun, trainer

ROWS = [{"q": f"Question {i}?", "a": f" Answer {i**3}."} for i in range(1500)]
DATA = {"prompt": "{q}", "completion": "{a}", "validation": 0.1, "sequence_length": 64}


def cached_files(folder):
    return sorted(path for path in folder.glob(".cache/trainer/tokens/*/*/*") if path.is_file())


def damaged(content, kind, draw):
    at = draw.randrange(len(content))
    return {
        "zeros": content[:at] + bytes(len(content) - at),
        "bit": content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
        "cut": content[: at // 4096 * 4096],
        "shifted": content[4096:] + content[:4096] if len(content) > 8192 else content + b"\0",
    }[kind]


@pytest.mark.parametrize("packing", ["concat", "documents"])
@pytest.mark.parametrize("kind", ["zeros", "bit", "cut", "shifted"])
def test_damage_to_any_file_changes_no_sequence(kind, packing, tmp_path, run_preview):
    write_rows(tmp_path / "a.jsonl", ROWS)

    def shown():
        return run_preview("a.jsonl", "--json", "--count", 10**5, packing=packing, **DATA).stdout

    expected = shown()
    files = {path: path.read_bytes() for path in cached_files(tmp_path)}
    assert len(files) >= 4
    draw = random.Random(0)
    for path, content in files.items():
        path.write_bytes(damaged(content, kind, draw))
        assert shown() == expected, path.name
        path.write_bytes(content)


def write_config(folder, **data):
    model = {"family": "gptj", "layers": 1, "hidden": 8, "heads": 1, "context": 64}
    config = {"output": "run", "device": DEVICE, "model": model, "data": {"train": "a.jsonl", **data}}
    (folder / "run.yaml").write_text(json.dumps(config | {"train": {"steps": 4, "batch_size": 4}}))


def test_prepare_mends_what_it_has_no_need_to_read(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_config(tmp_path, **DATA)
    trainer("prepare", "--config", "run.yaml", cwd=tmp_path)
    [tokens] = tmp_path.rglob("tokens/*/*/tokens")
    content = tokens.read_bytes()
    tokens.write_bytes(content[:50_000] + bytes(8) + content[50_008:])
    assert "warning: the token cache is damaged" in trainer("prepare", "--config", "run.yaml", cwd=tmp_path).stderr
    assert tokens.read_bytes() == content


def test_ranks_that_come_upon_damage_in_a_resume_rebuild_it_and_go_on(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_config(tmp_path, prompt="{q}", completion="{a}")

    def losses(output, *flags, status=0):
        mpirun(2, "trainer", "--config", "run.yaml", f"--set=output={output}", *flags, cwd=tmp_path, status=status)
        rows = map(json.loads, (tmp_path / output / "metrics.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]

    expected = losses("unbroken")
    losses("run", "--set=train.time_limit=0.001s", status=75)
    [tokens] = tmp_path.rglob("tokens/*/*/tokens")
    content = tokens.read_bytes()
    # The start and the end are read when the data is opened.
    tokens.write_bytes(content[:4096] + bytes(len(content) - 8192) + content[-4096:])
    assert losses("run") == expected


def test_a_file_size_limit_is_an_error_that_leaves_nothing(tmp_path):
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_config(tmp_path, **DATA)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = trainer("prepare", "--config", "run.yaml", cwd=tmp_path, preexec_fn=limit, status=1)
    assert "File too large" in done.stderr
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("command", [["prepare"], ["preview"], []])
def test_a_signal_while_tokenizing_leaves_nothing(command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "A line of text."}\n' * 100_000)
    write_config(tmp_path, train=["a.jsonl"] * 2000)
    with subprocess.Popen(
        [BIN / "trainer", *command, "--config", "run.yaml"], cwd=tmp_path, stderr=subprocess.PIPE
    ) as job:
        while job.poll() is None and not list(tmp_path.glob(".cache/trainer/tokens/.*.partial/tokens")):
            time.sleep(0.01)
        job.send_signal(signal.SIGTERM)
        try:
            message = job.communicate(timeout=60)[1].decode()
        finally:
            job.kill()
    assert job.returncode != 0
    assert "Stopped by a signal" in message
    assert not list(tmp_path.rglob("*.partial"))
