"""Fixtures of the tests that drive the built programs and compare them with the Python libraries."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    """The folder of real text, tokenizers and configs."""
    if "TRAINER_TEST_DATA" not in os.environ:
        pytest.skip("TRAINER_TEST_DATA is not set")
    return Path(os.environ["TRAINER_TEST_DATA"])


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keeps the default token cache out of the user's home folder, and the user's offline mode from the mock hubs."""
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
    monkeypatch.setenv("HOME", str(tmp_path))
