"""`trainer sweep`, beside the runs that it stands for."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from support.programs import BIN, DEVICE, ROOT, trainer


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"family": "gptj", "layers": 1, "hidden": 32, "heads": 2, "context": 64, "tokenizer": "bytes"}
    data = {"train": str(ROOT / "lib/base/files.h"), "validation": str(ROOT / "lib/base/log.h"), "cache": "cache"}
    settings = {"output": "runs", "device": DEVICE, "model": model, "data": data | {"sequence_length": 16}}
    Path("run.yaml").write_text(yaml.safe_dump(settings | {"train": {"precision": "fp32", "steps": 8}}))


def sweep(*arguments, **options):
    return trainer("sweep", "--config=run.yaml", "--ranks=1", *arguments, **options)


def rows_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def snapshot():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_runs_are_ranked_and_failures_stop_nothing():
    varied = "--vary=optimizer.lr=1e-4,1e6,fast,1e-2"
    done = sweep(varied, "--json", status=1)
    assert done.stderr.index("Run 3 of 4: optimizer.lr=fast is refused") < done.stderr.index("Run 1 of 4")
    found = json.loads(done.stdout)
    ranked = [(run["settings"]["optimizer.lr"], run["status"]) for run in found["runs"]]
    assert ranked == [("1e-2", "ok"), ("1e-4", "ok"), ("1e6", "failed"), ("fast", "refused")]
    assert (found["best"], found["privacy"]) == ("runs/lr-0.01/model", None)
    cached = {*Path("cache").rglob("*")}
    trainer("--config=run.yaml", "--set=optimizer.lr=1e-2", "--set=output=alone", "--set=data.cache=own")
    assert len(cached) == len([*Path("own").rglob("*")])
    assert found["runs"][0]["validation_loss"] == pytest.approx(rows_of("alone")[-1]["eval_loss"], rel=1e-5)
    page = Path(found["report"]).read_text()
    assert "runs/lr-0.01<" in page and "runs/lr-1e-4<" in page

    again = sweep("--vary=optimizer.lr=0.0001,0.01,1e-3")
    assert again.stderr.count("already finished") == 2
    assert [line.split()[0] for line in again.stdout.splitlines()[:4]] == ["optimizer.lr", "0.01", "1e-3", "0.0001"]
    assert "The best is in runs/lr-0.01/model." in again.stdout


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_sweep_goes_on(sent):
    flags = ["--vary=train.steps=2,400,3", "--set=checkpoint.every=20", "--json"]
    with subprocess.Popen([BIN / "trainer", "sweep", "--config=run.yaml", "--ranks=1", *flags]) as process:
        while not any(Path("runs/steps-400/checkpoints").glob("step-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(sent)
    assert process.returncode == (75 if sent == signal.SIGTERM else -9)
    assert not Path("runs/steps-3").exists()
    done = sweep(*flags)
    assert json.loads(done.stdout)["best"] == "runs/steps-400/model"
    assert [row["step"] for row in rows_of("runs/steps-400") if "loss" in row] == [*range(1, 401)]


def test_the_time_limit_is_the_whole_sweeps():
    found = json.loads(sweep("--vary=train.seed=1,2", "--set=train.time_limit=0.01s", "--json", status=75).stdout)
    assert ([run["status"] for run in found["runs"]], found["best"]) == (["stopped"], None)


def test_keys_in_output_name_the_folders_and_other_validation_is_pointed_out():
    flags = ["--set=output='{{r}}/n{data.sequence_length}'", "--vary=data.sequence_length=12,16"]
    text = sweep(*flags, "--vary=report.prompts=['../<a> {b}']", "--set=report.sample_tokens=1").stdout
    assert "validated on different tokens" in text
    assert sorted(path.name for path in Path("{r}").iterdir()) == ["n12", "n16", "report.html"]
    assert len([*Path("{r}").glob("n*/prompts-*/model")]) == 2


def test_the_budgets_are_summed():
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"row {i}"}) + "\n" for i in range(40)))
    flags = ["--set=data.train=rows.jsonl", "--set=privacy.epsilon=1", "--set=train.steps=2"]
    done = sweep(*flags, "--vary=privacy.epsilon=1,2", "--json")
    assert "together spend up to epsilon 3" in done.stderr
    spent = [json.loads(path.read_text())["epsilon"] for path in Path("runs").glob("*/privacy.json")]
    assert json.loads(done.stdout)["privacy"] == {"epsilon": pytest.approx(sum(spent)), "delta": pytest.approx(2e-6)}
    assert sum(spent) == pytest.approx(3, abs=0.01)
    assert "has no guarantee" in sweep(*flags, "--vary=privacy={epsilon: 1},null").stdout


def test_other_experiments_are_never_touched():
    trainer("--config=run.yaml", "--set=output=runs/seed-2", "--set=train.seed=2", "--set=optimizer.lr=1e-3")
    Path("mine").mkdir()
    Path("mine/report.html").write_text("mine")
    before = snapshot()
    for flags, message in [
        (["--vary=train.seed=1,2"], "runs/seed-2, which holds another experiment: optimizer.lr was"),
        (["--vary=train.seed=1", "--set=output=runs/seed-2"], "which is the folder of a run"),
        (["--vary=train.seed=1", "--set=output=runs/seed-2/deeper"], "which is the folder of a run"),
        (["--vary=train.seed=1", "--set=output=mine"], "which the trainer did not write"),
        (["--vary=optimizer.lr=1e-4,0.0001"], "list each value once"),
        (["--vary=train.seed=1", "--set=data.validation=null"], "set data.validation"),
        (["--vary=learning_rate=1"], "did you mean optimizer.lr?"),
        ([], "--vary is required"),
    ]:
        assert message in sweep(*flags, status=2).stderr
    assert snapshot() == before
