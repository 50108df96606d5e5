"""What running a command again does, for each thing that the output folder may hold."""

import json
import shutil

import pytest
from hub.mock_hub import MockHub
from support.experiments import LENGTH, make_blocks, make_model, read_metrics, train, write_config
from support.reruns import ENDLESS, ONE_STEP, checkpoints, contents, running, settings, tiny_config


def test_a_run_with_no_checkpoint_and_no_model_is_reused(tmp_path):
    config = tiny_config(tmp_path, checkpoint={"every": "never"})
    train(config)
    shutil.rmtree(tmp_path / "run/model")
    train(config, *settings("optimizer.lr=0.5", "train.steps=2"))
    assert [(row["step"], row["lr"]) for row in read_metrics(tmp_path / "run")] == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "run.json", "model/a", "adapter/a", "checkpoints/a"])
def test_files_that_the_trainer_did_not_write_are_named(tmp_path, name):
    config, theirs = tiny_config(tmp_path), tmp_path / "run" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text("{}")
    for flags in ([], ["--restart"]):
        assert f"holds {name.split('/')[0]} that the trainer did not write" in train(config, *flags, status=2).stderr
    assert contents(tmp_path / "run") == {theirs: b"{}"}


def test_a_model_put_into_an_unfinished_run_is_not_taken_for_its_result(tmp_path):
    config = tiny_config(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("Other names are welcome.")
    train(config, *ONE_STEP, status=75)
    (tmp_path / "run/model").mkdir()
    assert "holds model that the trainer did not write" in train(config, status=2).stderr


def test_a_finished_run_says_so_and_goes_on_with_more_steps(tmp_path):
    config, output = tiny_config(tmp_path), tmp_path / "run"
    train(config)
    before = contents(output)
    for again in ([], settings("train.steps=3", "memory.recompute=full")):
        assert "finished, at step 7" in train(config, *again).stderr
    assert contents(output) == before

    log = train(config, *settings("train.epochs=4")).stderr
    assert "12 steps instead of 7, so the learning rate changes from 0.00143 to 0.00417" in log
    old = before[output / "model/model.safetensors"]
    assert (output / "model-step-7/model.safetensors").read_bytes() == old
    assert (output / "model/model.safetensors").read_bytes() != old
    assert [row["step"] for row in read_metrics(output)] == list(range(1, 13))


def test_a_lost_model_is_written_again_without_a_step(tmp_path):
    config, output = tiny_config(tmp_path, data={"validation": 0.2}), tmp_path / "run"
    train(config)
    shutil.rmtree(output / "tensorboard")  # Each start writes it anew, with other times.
    before = contents(output)
    shutil.rmtree(output / "model")
    train(config)
    shutil.rmtree(output / "tensorboard")
    assert contents(output) == before


def test_steps_that_no_checkpoint_leads_to_are_refused(tmp_path):
    config = tiny_config(tmp_path, checkpoint={"every": "never"})
    for _ in range(2):
        train(config, *ONE_STEP, status=75)
    assert "has reached step 2" in train(config, *settings("train.steps=1"), status=2).stderr
    train(config)
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "no whole checkpoint" in train(config, *settings("train.steps=9"), status=2).stderr
    assert (tmp_path / "run/model").exists()


def test_another_experiment_is_refused_with_the_difference(tmp_path):
    config, output = tiny_config(tmp_path, data={"validation": str(tmp_path / "validation.jsonl")}), tmp_path / "run"
    train(config, *settings("model.mlp=24"), *ONE_STEP, status=75)
    before = contents(output)

    def refusal(*changes):
        log = train(config, *settings("model.mlp=24", *changes), status=2).stderr
        assert "--restart" in log and contents(output) == before
        return log

    assert "optimizer.lr was 0.01 and is now 0.02" in refusal("optimizer.lr=0.02")
    assert "train.batch_size was 2 and is now 3" in refusal("train.batch_size=3")
    assert "lora was absent" in refusal("lora.rank=2")
    assert "the model's shape" in refusal("model.mlp=auto")
    for split in ("validation", "train"):
        make_blocks(tmp_path / f"{split}.jsonl", 5 * LENGTH, seed=2)
        assert f"the tokens of data.{split} have changed" in refusal()


def test_restart_moves_the_old_folder(tmp_path):
    config = tiny_config(tmp_path, output=f"{tmp_path}/run/")
    for rate in (0.1, 0.2, 0.3):
        train(config, "--restart", *settings(f"optimizer.lr={rate}"))
    assert [read_metrics(tmp_path / name)[0]["lr"] for name in ("run.old-1", "run.old-2", "run")] == [0.1, 0.2, 0.3]
    onward = settings("model=null", f"model.path={tmp_path}/run/model")
    assert "whose model --restart would move" in train(config, "--restart", *onward, status=2).stderr


def test_a_base_model_whose_weights_changed_is_refused(tmp_path):
    base = make_model(tmp_path / "base", "gptj") / "model.safetensors"
    make_blocks(tmp_path / "train.jsonl", 5 * LENGTH)
    config = write_config(tmp_path, train={"steps": 3}, lora={"rank": 2})
    train(config, *ONE_STEP, status=75)
    original = base.read_bytes()
    base.write_bytes(original[:-4] + bytes(4))
    assert "weights have changed" in train(config, status=2).stderr
    base.write_bytes(original)
    train(config)

    # An adapter fills in settings that the config lacks, which are no difference.
    onward = write_config(
        tmp_path, output=f"{tmp_path}/b", model={"path": f"{tmp_path}/run/adapter"}, train={"steps": 2}
    )
    train(onward, *ONE_STEP, status=75)
    assert "Resuming" in train(onward).stderr


def test_a_resume_keeps_to_the_recorded_hub_commit(tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in make_model(tmp_path / "base", "gptj").iterdir()}
    make_blocks(tmp_path / "train.jsonl", 5 * LENGTH)
    config = write_config(tmp_path, model={"path": "owner/model"}, train={"steps": 2})
    hub = MockHub()
    try:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": f"{tmp_path}/home", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        commit = hub.publish("owner/model", files)
        train(config, *ONE_STEP, status=75)
        hub.publish("owner/model", files | {"config.json": json.dumps({"model_type": "other"}).encode()})
        train(config)
    finally:
        hub.stop()
    assert commit in (tmp_path / "run/config.yaml").read_text()


def test_two_live_jobs_cannot_share_a_folder_and_a_killed_one_blocks_nobody(tmp_path):
    config = tiny_config(tmp_path, train=ENDLESS)
    with running(config) as first:
        assert f"in use by process {first.pid}" in train(config, "--restart", status=2).stderr
        first.kill()
    assert "Waiting" not in train(config, *ONE_STEP, status=75).stderr
    assert checkpoints(tmp_path / "run") == ["step-1"]


def test_a_disk_that_is_too_small_is_refused_before_training(tmp_path):
    many = {"every": 1, "keep": 2**24}
    config = tiny_config(tmp_path, model={"hidden": 512, "layers": 8}, train={"steps": 10**9}, checkpoint=many)
    assert "up to 16,777,217 checkpoints" in train(config, status=2).stderr
    assert not (tmp_path / "run/metrics.jsonl").exists()
    # A short run never has that many.
    train(tiny_config(tmp_path, checkpoint=many))


def test_an_output_that_cannot_be_made_is_bad_input(tmp_path):
    config = tiny_config(tmp_path, output=f"{tmp_path}/train.jsonl/run")
    assert "nothing can be written: Not a directory" in train(config, status=2).stderr
