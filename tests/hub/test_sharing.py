"""One cache serves the trainer and huggingface_hub, whichever of them fills it."""

import os
from pathlib import Path

import pytest
from hub.client import arguments, ask, refused
from huggingface_hub import HfApi, hf_hub_download, scan_cache_dir, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from support.programs import run

NAMES = ["config.json", "model.safetensors", "vocab.json"]
ENDPOINT = os.environ.get("HF_ENDPOINT", "https://huggingface.co")


@pytest.fixture
def hub(hub):
    """huggingface_hub tells the storage from the hub by the host's name alone."""
    hub.storage_url = hub.storage_url.replace("127.0.0.1", "localhost")
    return hub


def layout(cache):
    """Every link's target and every file's content."""
    paths = (path for path in cache.glob("*--*/**/*") if path.is_file() and path.parent.name != "trees")
    return {p.relative_to(cache): p.readlink() if p.is_symlink() else p.read_bytes() for p in paths}


def test_both_leave_the_same_cache(hub, cache, tmp_path):
    files = {"a/b/small.txt": b"text", "large.parquet": bytes(20_000)}
    hub.publish("datasets/owner/data", files)
    ask(*(f"get={name}" for name in files), "find=lost.txt", kind="dataset", name="owner/data")
    options = {"repo_type": "dataset", "cache_dir": tmp_path / "python", "endpoint": hub.url, "token": False}
    for name in files:
        hf_hub_download("owner/data", name, **options)
    with pytest.raises(EntryNotFoundError):
        hf_hub_download("owner/data", "lost.txt", **options)
    assert layout(cache) == layout(tmp_path / "python") and len(layout(cache)) == 6


def test_python_uses_what_the_trainer_fetched(hub, cache):
    commit, *paths = ask("commit", *(f"get={name}" for name in NAMES))
    hub.requests.clear()
    assert [try_to_load_from_cache("owner/model", name, cache) for name in NAMES] == paths
    api = HfApi(endpoint=hub.url, token=False)
    assert api.snapshot_download("owner/model", revision=commit, cache_dir=cache) == str(Path(paths[0]).parent)
    assert hub.requests == []
    scan = scan_cache_dir(cache)
    assert scan.warnings == [] and [repository.nb_files for repository in scan.repos] == [3]


def test_the_trainer_uses_pythons_snapshot(hub, cache):
    [commit] = hub.files
    api = HfApi(endpoint=hub.url, token=False)
    folder = api.snapshot_download("owner/model", revision=commit, cache_dir=cache, ignore_patterns="vocab.json")
    hub.requests.clear()
    assert ask("weights", "list=*", "find=tokenizer.model", revision=commit) == [folder, *NAMES, "absent"]
    assert hub.requests == []


def test_what_python_never_asked_about_is_doubted_aloud(hub, cache):
    path = hf_hub_download("owner/model", "config.json", cache_dir=cache, endpoint=hub.url, token=False)
    done = run("hub_client", *arguments(["get=config.json", "find=vocab.json", "list=*"], network="cache_only"))
    assert done.stdout.splitlines() == [path, "absent", "config.json"]
    assert done.stderr.count("trainer prepare") == 2
    assert "trainer prepare" in refused("get=vocab.json", network="cache_only")
    assert "trainer prepare" in refused("weights", network="cache_only")


def test_a_real_model(cache, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", ENDPOINT)
    name = "distilbert/distilgpt2"
    calls = ["weights", "get=config.json", "get=tokenizer.json", "find=tokenizer.model", "list=*.txt"]
    done = run("hub_client", *arguments(calls, name=name), status=None, timeout=900)
    if "is unreachable" in done.stderr:
        pytest.skip("the hub is unreachable")
    assert done.returncode == 0 and done.stdout.splitlines()[3:] == ["absent", "merges.txt"], done.stderr
    path = Path(hf_hub_download(name, "model.safetensors", cache_dir=cache, local_files_only=True))
    with safe_open(path, "numpy") as file:
        assert file.get_slice("transformer.wte.weight").get_shape() == [50257, 768]
    path.resolve().unlink()  # pytest keeps the folders of its last runs.
