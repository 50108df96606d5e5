"""The reference page, and config.yaml as another YAML reader sees it."""

import re

import yaml
from support.programs import ROOT, trainer

PAGE = ROOT / "docs/configuration.md"
MARKER = "<!-- The rest of this page is the output of `trainer options --markdown`. -->\n"


def test_the_reference_page_is_current():
    assert PAGE.read_text().partition(MARKER)[2] == trainer("options", "--markdown").stdout


def test_the_example_on_the_page_is_valid_and_pyyaml_reads_the_result(tmp_path):
    (tmp_path / "run.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    done = trainer("check", "--config", tmp_path / "run.yaml", "--set", "train.freeze=['*.0.*', 'no', 1e3]")
    config = yaml.safe_load(done.stdout)
    assert config["output"] == "runs/pythia-2e-5"
    assert (config["optimizer"]["lr"], config["optimizer"]["eps"]) == (2e-5, 1e-8)
    assert config["train"]["freeze"] == ["*.0.*", "no", "1e3"]
