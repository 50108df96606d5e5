"""The export's README.md, as huggingface_hub reads it."""

import re

import pytest
import yaml
from hub.mock_hub import MockHub
from huggingface_hub import ModelCard
from support.experiments import make_model, read_metrics, train, write_config
from support.programs import trainer


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_card_credits_the_hub_and_its_example_runs(tmp_path, monkeypatch, lora):
    base = make_model(tmp_path / "base", "gptj", vocab_size=257)
    hub = MockHub()
    commit = hub.publish("owner/base", {path.name: path.read_bytes() for path in base.iterdir()})
    hub.publish("datasets/owner/data", {"train.txt": b"Some text to learn from. " * 20})
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    sections = dict(
        data={"train": "hf://datasets/owner/data/train.txt", "validation": 0.1}, train={"steps": 2}, lora=lora
    )
    result = tmp_path / "run" / ("adapter" if lora else "model")
    try:
        train(write_config(tmp_path, model={"path": "owner/base", "tokenizer": "bytes"}, **sections))
        trainer("export", "--from", result, "--to", tmp_path / "whole", *["--merge"] * bool(lora))
    finally:
        hub.stop()

    loss = read_metrics(tmp_path / "run", "eval_loss")[-1]["eval_loss"]
    for folder, library in ((result, "peft" if lora else "transformers"), (tmp_path / "whole", "transformers")):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.library_name, card.data.base_model) == (library, "owner/base")
        assert commit in card.text and f"2 steps, to a validation loss of {loss:.4f}" in card.text
        assert str(tmp_path) not in card.content
        shown = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card.text, re.DOTALL)[1])
        assert (shown["optimizer.lr"], shown.get("lora.rank")) == ((2e-4, 2) if lora else (5e-5, None))
    card = ModelCard.load(result / "README.md")
    assert card.data.datasets == ["owner/data"]

    if lora:
        path = result / "adapter_config.json"
        path.write_text(path.read_text().replace("owner/base", str(base)))
    monkeypatch.chdir(result)
    names = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    assert names["ids"].tolist() == [list(b"The")]
