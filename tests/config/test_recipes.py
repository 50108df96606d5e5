"""The files of configs/: the recipes, and the schema beside the real parser."""

import json
import re

import jsonschema
import pytest
import yaml
from support.programs import ROOT, trainer
from support.published import offline_hub

RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
SCHEMA = ROOT / "configs/schema.json"
BASE = "output: o\nmodel: {path: m}\ndata: {train: t}\n"


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_is_current():
    assert SCHEMA.read_text() == trainer("options", "--json-schema").stdout


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_hardware_that_it_names_and_the_schema(recipe, validator, tmp_path):
    text = recipe.read_text()
    assert text.startswith("# yaml-language-server: $schema=schema.json\n")
    validator.validate(yaml.safe_load(text))
    validator.validate(yaml.safe_load(trainer("check", "--config", recipe).stdout))
    command = re.search(rf"^# +trainer (plan --config configs/{recipe.name}.*)", text, re.MULTILINE)[1]
    assert json.loads(trainer(*command.split(), "--json", cwd=ROOT, env=offline_hub(tmp_path / "hub")).stdout)["fits"]


def accepted(tmp_path, text):
    (tmp_path / "base.yaml").write_text(BASE)
    (tmp_path / "run.yaml").write_text(f"extends: base.yaml\n{text}\n")
    return trainer("check", "--config", tmp_path / "run.yaml", status=None)


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("train.steps: 1e3", True),
        ("train.steps: many", False),
        ("lora: {}", True),
        ("lora: null", True),
        ("lora: true", False),
        ("trian: {steps: 1}", False),
        ("train: {step: 1}", False),
        ("train.step: 1", False),
        ("parallel: {sharding: FSDP, unit: 500M}", True),
        ("parallel: {sharding: zero4}", False),
        ("optimizer: {lr: 2e-5, betas: [0.9, 0.95], warmup: 100}", True),
        ("optimizer: {lr: -2e-5}", False),
        ("optimizer: {betas: [0.9, 1]}", False),
        ("optimizer: {warmup: 1.5}", False),
        ("memory: {limit: 38 GiB, offload: Auto}", True),
    ],
)
def test_the_schema_and_the_parser_agree(validator, tmp_path, text, valid):
    assert (accepted(tmp_path, text).returncode == 0) == valid
    assert validator.is_valid(yaml.safe_load(text)) == valid


def test_they_agree_on_every_type_of_key_with_every_kind_of_value(validator, tmp_path):
    values = ["-1", "0", "0.5", "3", "2.5", "99999999999", "true", "auto", "word", "''", "90s", "2GiB", "[a]", "{a: b}"]
    help_text = trainer("options").stdout
    keys = {takes: key for key, takes in re.findall(r"^(\S+): .*\n +Takes (.*)", help_text, re.MULTILINE)}
    assert len(keys) > 25
    (tmp_path / "run.yaml").write_text(BASE)
    offline = offline_hub(tmp_path / "hub")
    for takes, key in keys.items():
        # One process judges all the values. It finds no model, so nothing runs.
        arguments = ["--config", tmp_path / "run.yaml", "--json", f"--vary={key}={','.join(values)}"]
        runs = json.loads(trainer("compare", *arguments, status=2, env=offline).stdout)["runs"]
        for value, run in zip(values, runs, strict=True):
            # Other complaints are about combinations, which the schema leaves to the parser.
            refused = f"it must be {takes.rstrip('.')}" in run["reason"] or "has a source" in run["reason"]
            assert validator.is_valid({key: yaml.safe_load(value)}) != refused, (key, value)
