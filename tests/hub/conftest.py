import os
import random

import pytest
from hub.mock_hub import MockHub


@pytest.fixture
def cache(private_cache, tmp_path, monkeypatch):
    """An empty hub cache, with none of the user's settings."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_CACHE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home/hub"


@pytest.fixture
def weights():
    return random.Random(0).randbytes(1_500_000)


@pytest.fixture
def hub(cache, weights, monkeypatch):
    """A mock hub that holds the model "owner/model"."""
    mock = MockHub()
    mock.publish("owner/model", {"config.json": b"{}", "vocab.json": b"[]", "model.safetensors": weights})
    monkeypatch.setenv("HF_ENDPOINT", mock.url + "/")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    yield mock
    mock.stop()
