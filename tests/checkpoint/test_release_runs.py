"""Runs that release 09bb4d2 wrote: stopped after two of six steps, and as that release then finished them.

They rely on defaults that have changed since. Their instruction data is joined and cut into blocks, a fraction of
those is held out, the prompt gets a second BOS and half of the answers a second EOS. The base's config.json ties a
head that its file holds apart. The runs' reports were left out, and the adapters name their base by a relative path.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.experiments import evaluate, load_model, read_metrics, train
from support.private_runs import ledger
from support.programs import trainer
from support.reruns import ONE_STEP, settings, weights

RELEASE = Path(__file__).parent / "release-09bb4d2"


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def column(output, key):
    return [row[key] for row in read_metrics(Path(output), key)]


def test_the_lora_run_resumes_to_the_releases_losses_and_weights():
    # The second resume is from a checkpoint of today's.
    assert "Resuming from lora/checkpoints/step-2" in train("lora.yaml", *ONE_STEP, status=75).stderr
    train("lora.yaml")
    for key in ("loss", "grad_norm", "tokens", "eval_loss"):
        assert column("lora", key) == pytest.approx(column("finished/lora", key), rel=1e-4)
    torch.testing.assert_close(weights(Path("lora")), weights(Path("finished/lora")), atol=1e-4, rtol=0)
    assert evaluate("lora.yaml")["loss"] == pytest.approx(column("finished/lora", "eval_loss")[0], rel=1e-4)


def test_the_private_run_resumes_to_the_releases_epsilon_and_loss():
    (loss,) = column("finished/private", "eval_loss")
    assert evaluate("private.yaml", "--model", "private")["loss"] > loss + 0.1
    assert "Resuming from private/checkpoints/step-2" in train("private.yaml").stderr
    assert column("private", "eval_loss") == [pytest.approx(loss, abs=0.02)]
    assert column("private", "epsilon") == pytest.approx(column("finished/private", "epsilon"))
    ours, theirs = (ledger(Path(output)) | {"statement": ""} for output in ("private", "finished/private"))
    assert ours == theirs | {"epsilon": pytest.approx(theirs["epsilon"])}


@pytest.mark.parametrize("name", ["lora", "private"])
def test_a_finished_run_and_its_adapter_open(name):
    config, output = f"{name}.yaml", f"finished/{name}"
    loss = pytest.approx(column(output, "eval_loss")[0], rel=1e-4)
    assert "already finished" in train(config, *settings(f"output={output}")).stderr
    assert evaluate(config, *settings(f"output={output}", "lora=null"))["loss"] == loss
    trainer("export", "--from", output, "--to", "merged", "--merge", "--dtype", "fp32")
    assert evaluate(config, *settings(f"output={output}"), "--model", "merged")["loss"] == loss
    assert load_model("merged").config.tie_word_embeddings
    trainer("report", output)


def test_a_restart_counts_what_the_releases_ledger_spent():
    spent = ledger(Path("finished/private"))
    train("private.yaml", "--restart", *settings("output=finished/private"))
    assert ledger(Path("finished/private"))["earlier_runs"] == [{key: spent[key] for key in ("epsilon", "delta")}]
    assert ledger(Path("finished/private.old-1")) == spent


def test_a_changed_base_is_still_noticed():
    tensors = load_file("base/model.safetensors")
    save_file(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]}, "base/model.safetensors")
    assert "weights have changed" in train("lora.yaml", status=2).stderr
    assert "has changed since" in trainer("export", "--from", "lora", "--to", "out", status=2).stderr
