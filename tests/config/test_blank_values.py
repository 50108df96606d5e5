"""A key with no value is refused. Only the word null removes."""

import pytest
import yaml
from support.programs import trainer

BASE = "output: o\nmodel: {path: m}\ndata: {train: t, validation: v}\nprivacy: {epsilon: 1}\nlora: {rank: 4}\n"


def check(folder, text, *settings, status=0):
    (folder / "base.yaml").write_text(BASE)
    (folder / "run.yaml").write_text(f"\ufeffextends: base.yaml  # é\n{text}", newline="")
    return trainer("check", "--config", folder / "run.yaml", *(f"--set={s}" for s in settings), status=status)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("privacy:\n  # epsilon: 1\n", "privacy"),
        ("privacy:", "privacy"),
        ("privacy: # null\r\ndevice: cpu\r\n", "privacy"),
        ("lora:\nprivacy: null\n", "lora"),
        ("train:\n", "train"),
        ("privacy: {epsilon: , noise_multiplier: 1}\n", "privacy.epsilon"),
        ("lora: {rank}\n", "lora.rank"),
        ("data:\n  validation:\n  shuffle: null\n", "data.validation"),
        ("train.freeze:\n", "train.freeze"),
    ],
)
def test_in_a_file(tmp_path, text, key):
    assert f": {key} has no value" in check(tmp_path, text, status=2).stderr


@pytest.mark.parametrize("setting", ["privacy=", "privacy= ", "privacy=# none", "lora=\n", "data={validation: }"])
def test_on_the_command_line(tmp_path, setting):
    assert "has no value" in check(tmp_path, "", setting, status=2).stderr


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("privacy: null\nlora: ~ # none\ndata: {validation: NULL}", []),
        ("privacy: &none null\r\nlora: *none\r\ndata:\r\n  validation:\r\n    null\r\n", []),
        ("", ["privacy=null", "lora= null", "data={validation: null, shuffle: null}"]),
    ],
)
def test_null_removes(tmp_path, text, settings):
    config = yaml.safe_load(check(tmp_path, text, *settings).stdout)
    assert not {"privacy", "lora"} & config.keys()
    assert config["data"]["validation"] is None
