"""A private run's budget, through stops, kills and reruns."""

import json
import shutil
from pathlib import Path

import pytest
from dp_accounting.pld import privacy_loss_distribution
from support.experiments import read_metrics, train
from support.private_runs import RECORDS, ledger, make_records, private_config, write_rows
from support.programs import trainer
from support.reruns import ONE_STEP, checkpoints, running, settings, wait_until, weights

FORMAT_1 = Path(__file__).parent / "format-1"
NOISE_ONLY = {"epsilon": None, "noise_multiplier": 2}


def true_epsilons(stated, steps):
    step = privacy_loss_distribution.from_gaussian_mechanism(
        stated["noise_multiplier"], sampling_prob=stated["sampling_rate"]
    )
    return [step.self_compose(count).get_epsilon_for_delta(stated["delta"]) for count in steps]


def steps_of(output):
    return [row["step"] for row in read_metrics(output, "epsilon")]


def test_a_run_spends_its_budget_and_states_it(tmp_path):
    config = private_config(tmp_path)
    log = train(config).stderr
    output = tmp_path / "run"
    stated = ledger(output)
    assert (stated["steps"], stated["delta"], stated["sampling_rate"], stated["records"]) == (6, 1e-5, 0.1, RECORDS)
    assert "row" in stated["unit"]
    rows = read_metrics(output, "step")
    assert all(row.keys() == {"step", "lr", "epsilon"} for row in rows)
    for row, true in zip(rows, true_epsilons(stated, range(1, 7)), strict=True):
        assert true - 1e-6 <= row["epsilon"] < true + 0.01
    assert 1.99 < rows[-1]["epsilon"] == stated["epsilon"] <= 2
    assert "epsilon 2" in log and "train.clip_norm, data.shuffle and data.packing do not apply" in log
    assert f"noise_multiplier: {stated['noise_multiplier']}" in (output / "config.yaml").read_text()

    trainer("export", "--from", output / "checkpoints/step-6", "--to", tmp_path / "exported")
    trainer("export", "--from", output, "--to", tmp_path / "again")
    for folder in (output / "model", tmp_path / "exported", tmp_path / "again"):
        assert stated["statement"] in (folder / "README.md").read_text()

    assert "already finished" in train(config).stderr
    assert "6 steps have spent" in train(config, *settings("train.steps=7"), status=2).stderr
    assert ledger(output) == stated


def test_a_given_noise_stops_at_the_budget(tmp_path):
    config = private_config(tmp_path, privacy={"epsilon": 0.7, "noise_multiplier": 2}, train={"steps": 1000})
    log = train(config).stderr
    stated = ledger(tmp_path / "run")
    last, beyond = true_epsilons(stated, [stated["steps"], stated["steps"] + 1])
    assert last <= 0.7 < beyond + 0.002
    assert f"ends the run at step {stated['steps']} of 1000" in log
    assert steps_of(tmp_path / "run")[-1] == stated["steps"] and weights(tmp_path / "run")
    assert "already finished" in train(config).stderr


def test_without_a_budget_more_steps_add_up_and_a_huge_epsilon_is_warned_of(tmp_path):
    config = private_config(tmp_path, privacy={"epsilon": None, "noise_multiplier": 0.1})
    assert "guarantees next to nothing" in train(config).stderr
    first = ledger(tmp_path / "run")
    train(config, *settings("train.steps=9"))
    assert ledger(tmp_path / "run")["steps"] == 9
    assert ledger(tmp_path / "run")["epsilon"] > first["epsilon"]


def test_a_stopped_run_finishes_on_other_ranks_with_the_same_noise_multiplier(tmp_path):
    config = private_config(tmp_path)
    train(config, *ONE_STEP, status=75)
    first = ledger(tmp_path / "run")
    assert first["steps"] == 1
    assert "ends the run at step 6 of 8" in train(config, *settings("train.steps=8"), ranks=2).stderr
    stated = ledger(tmp_path / "run")
    assert (stated["steps"], stated["noise_multiplier"]) == (6, first["noise_multiplier"])
    assert steps_of(tmp_path / "run") == [1, 2, 3, 4, 5, 6]


def test_a_killed_run_has_paid_for_what_it_told_and_keeps_to_its_budget(tmp_path):
    data = {"validation": str(tmp_path / "validation.jsonl")}
    length = {"steps": 400, "eval_every": 50}
    config = private_config(tmp_path, data=data, train=length, checkpoint={"every": "never"})
    output = tmp_path / "run"
    with running(config) as process:
        wait_until(lambda: "eval_loss" in (output / "metrics.jsonl").read_text())
        process.kill()
    told = read_metrics(output, "eval_loss")[-1]["step"]
    saved = max(int(name.removeprefix("step-")) for name in checkpoints(output) if name.startswith("step-"))
    paid = ledger(output)["steps"]
    assert told <= saved <= paid < 400
    train(config)
    assert ledger(output)["steps"] == 400 and ledger(output)["epsilon"] <= 2
    assert steps_of(output) == list(range(1, 401 - (paid - saved)))


def test_steps_that_were_never_released_cost_nothing(tmp_path):
    config = private_config(tmp_path, train={"steps": 10**4}, privacy=NOISE_ONLY)
    with running(config) as process:
        process.kill()
    assert ledger(tmp_path / "run")["steps"] == 0
    train(config, *settings("train.steps=2", "train.batch_size=5"))
    assert ledger(tmp_path / "run")["steps"] == 2


@pytest.fixture
def stopped(tmp_path):
    """A run of six steps that has checkpoints of its first two."""
    config = private_config(tmp_path)
    for _ in range(2):
        train(config, *ONE_STEP, status=75)
    return config, tmp_path / "run"


@pytest.mark.parametrize(("lost", "reached"), [("step-2", 5), ("step-2/checkpoint.json", 5), ("", 4)])
def test_lost_checkpoints_stay_paid_for(stopped, lost, reached):
    config, output = stopped
    path = output / "checkpoints" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "still count against the budget" in train(config).stderr
    assert steps_of(output)[-1] == reached
    assert ledger(output)["steps"] == 6 and ledger(output)["epsilon"] <= 2

    for name in ("checkpoints", "model"):
        shutil.rmtree(output / name)
    assert "cannot start over" in train(config, status=2).stderr


def test_a_ledger_is_never_reset(stopped):
    config, output = stopped
    text = (output / "privacy.json").read_text()
    for change in ("train.batch_size=5", "privacy.noise_multiplier=9", "privacy.epsilon=3", "privacy=null"):
        assert "another experiment" in train(config, *settings(change), status=2).stderr
    (output / "privacy.json").write_text(text[:50])
    assert "not a whole privacy ledger" in train(config, status=2).stderr
    (output / "privacy.json").unlink()
    assert "privacy.json is missing" in train(config, status=2).stderr
    (output / "privacy.json").write_text(json.dumps(json.loads(text) | {"steps": 0}))
    train(config, *ONE_STEP, status=75)
    assert ledger(output)["steps"] == 3

    shutil.rmtree(output / "checkpoints")
    for change in ("train.batch_size=5", "privacy=null"):
        assert "counts private steps with other settings" in train(config, *settings(change), status=2).stderr


def test_a_restart_states_what_came_before(stopped):
    config, output = stopped
    before = ledger(output)
    assert "adds to that" in train(config, "--restart").stderr
    assert ledger(output.with_suffix(".old-1")) == before
    assert ledger(output)["earlier_runs"] == [{"epsilon": before["epsilon"], "delta": 1e-5}]
    assert "runs that came before it" in ledger(output)["statement"]


def test_changed_records_are_noticed_through_the_cache(stopped):
    config, output = stopped
    for rows in (make_records(RECORDS + 1), [*make_records()[1:], {"input_ids": [1, 2]}]):
        write_rows(output.parent / "train.jsonl", rows)
        assert "the tokens of data.train have changed" in train(config, status=2).stderr
    write_rows(output.parent / "train.jsonl", make_records())
    shutil.rmtree(output.parent / ".cache/trainer")
    assert "would go unnoticed" in train(config).stderr


def test_a_copied_checkpoint_brings_its_cost_and_replays_no_randomness(stopped):
    config, output = stopped
    copy = output.parent / "copy"
    shutil.copytree(output / "checkpoints/step-2", copy / "checkpoints/step-2")
    train(config)
    train(config, *settings(f"output={copy}"))
    assert ledger(copy) == ledger(output)
    ours, theirs = weights(output), weights(copy)
    assert not any(ours[name].equal(theirs[name]) for name in ours)


def test_format_1_is_read_and_a_later_one_refused(tmp_path):
    """Its run had released four steps."""
    config = private_config(tmp_path, privacy=NOISE_ONLY)
    output = shutil.copytree(FORMAT_1, tmp_path / "run")
    before = ledger(output)
    train(config)
    stated = ledger(output)
    assert stated.keys() >= before.keys()
    assert (stated["steps"], stated["earlier_runs"]) == (10, before["earlier_runs"])
    assert stated["epsilon"] == pytest.approx(true_epsilons(stated, [10])[0], abs=0.01)
    (output / "privacy.json").write_text('{"format": 2}')
    assert "ledger of format 2" in train(config, status=2).stderr
