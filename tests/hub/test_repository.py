"""Ids, revisions, listings, tokens, refusals and life without a network."""

import glob
import json
import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from hub.client import arguments, ask, content, refused
from hub.mock_hub import Reply
from support.programs import run

DATA = {"kind": "dataset", "name": "owner/data"}


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


def test_a_branch_is_followed_and_a_commit_is_not(hub):
    [old] = ask("commit", "get=config.json")[:1]
    new = hub.publish("owner/model", {"config.json": b"{ }"})
    assert ask("commit") == [new] and content("config.json") == b"{ }"
    hub.requests.clear()
    assert content("config.json", revision=old) == b"{}"
    assert ask("find=tokenizer.model", revision=old) == ["absent"]
    assert hub.requests == []


def test_awkward_names_reach_the_server_as_they_are(hub):
    files = {"a b/#1?%41 é[0].txt": b"x", "empty": b""}
    hub.publish("gpt2", files, revision="refs/pr/1")
    for network in ("allowed", "cache_only"):
        for file, expected in files.items():
            assert content(file, name="gpt2", revision="refs/pr/1", network=network) == expected


def test_a_data_set_is_listed_in_pages_and_then_without_the_network(hub):
    names = [f"raw/train-{i}.parquet" for i in range(7)]
    hub.publish("datasets/owner/data", {name: name.encode() for name in ["raw/test-0.parquet", *reversed(names)]})
    assert ask("list=raw/train-*", **DATA) == names
    assert content(names[3], **DATA) == names[3].encode()
    hub.stop()
    assert ask("list=**/train-*", **DATA) == names
    assert "trainer prepare" in refused(f"get={names[0]}", **DATA)


def test_globs_match_as_in_python(cache):
    draw = random.Random(0)
    for _ in range(60):
        path = Path("folder", *draw.choices(["a", "ab", "b", ".a"], k=draw.randrange(4)), draw.choice(["a.x", "b.y"]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    parts = ["*", "**", "**", "a*", "?", "[ab]*", "[!a]*", "ab", ".a", "*.x"]
    matched = 0
    for _ in range(100):
        pattern = "/".join(draw.choices(parts, k=draw.randint(1, 4)))
        found = {
            name for name in glob.glob(pattern, root_dir="folder", recursive=True) if Path("folder", name).is_file()
        }
        matched += len(found)
        assert ask(f"list={pattern}", name="folder") == sorted(found), pattern
    assert matched > 100


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ({"model.safetensors": b"1"}, ["pytorch_model.bin", "adapter_model.safetensors"]),
        ({"model.safetensors.index.json": index_of("a", "b", "a"), "a": b"1", "b": b"2"}, ["pytorch_model.bin"]),
        ({"pytorch_model.bin": b"1"}, ["tf_model.h5"]),
        ({"pytorch_model.bin.index.json": index_of("a.bin"), "a.bin": b"1"}, ["b.bin"]),
        ({"adapter_model.safetensors": b"1"}, ["adapter_model.bin"]),
    ],
)
def test_only_the_best_weights_are_fetched(hub, wanted, others):
    hub.publish("owner/model", wanted | dict.fromkeys(others, b"other"))
    [folder] = ask("weights")
    assert {path.name: path.read_bytes() for path in Path(folder).iterdir()} == wanted
    assert ask("weights", network="cache_only") == [folder]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "has no weights"),
        (index_of("lost"), "has no file lost"),
        (index_of(3), "weight_map"),
        (b"[" * 100_000, "weight_map"),
        *((index_of(name), "inside that folder") for name in ["../outside", "a/../../outside", "/outside", "a\0b", ""]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_index_is_refused(cache, index, message):
    Path("outside").touch()
    Path("folder/a").mkdir(parents=True)
    if index:
        Path("folder/model.safetensors.index.json").write_bytes(index)
    assert message in refused("weights", name="folder")


def test_a_folder_wins_over_an_id_and_needs_no_hub(hub):
    Path("owner/model").mkdir(parents=True)
    Path("owner/model/config.json").touch()
    assert ask("commit", "get=config.json", "find=vocab.json") == ["", "owner/model/config.json", "absent"]
    assert "is a file" in refused(name="owner/model/config.json")
    for name in ["./lost", "runs/a/model", "a--b/c", "../a", "a b", ""]:
        assert "neither a folder" in refused(name=name)
    assert "not the name of a branch" in refused(name="other/model", revision="../../x")
    assert hub.requests == []


def test_names_from_the_server_stay_in_their_folder(hub, tmp_path):
    hub.publish("datasets/owner/data", dict.fromkeys(["../../../../up", f"{tmp_path}/up", "a/../b", "good"], b"x"))
    assert ask("list=**", "list=../../../../*", **DATA) == ["good"]
    assert "inside that folder" in refused("get=../../../../up", **DATA)
    for header, message in [("X-Linked-Etag", "cannot name a file"), ("X-Repo-Commit", "names no commit")]:
        hub.tamper = lambda request, reply, key=header: replace(reply, headers={**reply.headers, key: "../../../up"})
        assert message in refused("weights")
    assert list(tmp_path.rglob("up*")) == []


def test_redirects_lead_only_to_http(hub, tmp_path):
    (tmp_path / "private").write_text("{}")
    ask("commit")
    hub.tamper = lambda request, reply: Reply(302, {"Location": f"file://{tmp_path}/private"})
    assert 'Protocol "file"' in refused("get=config.json")
    hub.tamper = lambda request, reply: Reply(302, {"Location": request.path})
    assert "redirects more than" in refused("get=config.json")


def test_a_listing_that_never_ends_is_refused(hub):
    hub.publish("datasets/owner/data", {"a": b""})
    hub.tamper = lambda request, reply: replace(reply, headers={**reply.headers, "Link": '<?again>; rel="next"'})
    assert "does not end" in refused("list=*", **DATA)


@pytest.mark.parametrize("in_file", [False, True])
def test_the_token_goes_to_the_hub_and_nowhere_else(hub, cache, weights, monkeypatch, in_file):
    hub.gated["owner/model"] = "hf_test"
    if in_file:
        cache.mkdir(parents=True)
        (cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_test\r\n")
    else:
        monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert content("model.safetensors") == weights and content("config.json") == b"{}"
    assert {(r.server, r.authorization) for r in hub.requests} == {("hub", "Bearer hf_test"), ("storage", None)}


def test_bad_settings_are_named_and_the_token_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_test\r\nX-Other: 1")
    message = refused()
    assert "HF_TOKEN" in message and "hf_test" not in message
    monkeypatch.setenv("HF_ENDPOINT", hub.url.removeprefix("http://"))
    assert "HF_ENDPOINT" in refused()
    assert hub.requests == []


def test_each_refusal_says_which_it_is(hub, cache, monkeypatch):
    assert "was not found" in refused(name="owner/other")
    assert "no revision 'v2'" in refused(revision="v2")
    hub.gated["owner/model"] = "hf_test"
    assert "is gated" in refused() and "set HF_TOKEN" in refused()
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "is gated" in refused() and "check that HF_TOKEN" in refused()
    hub.stop()
    assert "is unreachable" in refused()
    assert not cache.exists()


def test_a_mirror_with_bare_refusals_works(hub):
    hub.publish("datasets/owner/data", {"a": b"1"})
    hub.tamper = lambda request, reply: Reply(404) if reply.status >= 400 or "/api/models" in request.path else reply
    assert content("a", **DATA) == b"1"
    assert content("config.json") == b"{}" and ask("find=tokenizer.model") == ["absent"]
    assert "was not found" in refused(name="owner/other")


@pytest.mark.parametrize("obstacle", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "cache_only", "stopped", "failing"])
def test_without_the_hub_the_cache_is_used(hub, monkeypatch, obstacle):
    online = ask("commit", "get=config.json")
    hub.requests.clear()
    options = {"network": obstacle} if obstacle == "cache_only" else {}
    if obstacle.isupper():
        monkeypatch.setenv(obstacle, "True")
    elif obstacle == "stopped":
        hub.stop()
    elif obstacle == "failing":
        hub.tamper = lambda request, reply: Reply(502)
    assert ask("commit", "get=config.json", "find=tokenizer.model", **options) == [*online, "absent"]
    assert "vocab.json is not in the cache" in (message := refused("find=vocab.json", **options))
    assert "trainer prepare" in message
    if obstacle.isupper() or options:
        assert "trainer prepare" in refused("weights", **options)
        assert "trainer prepare" in refused(name="owner/other", **options)
        assert hub.requests == []


def test_a_silent_network_is_tried_once(hub, monkeypatch):
    ask("get=config.json")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        done = run("hub_client", *arguments(["get=config.json", "weights"]), status=2)
        assert "config.json" in done.stdout and "trainer prepare" in done.stderr
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(
    ("variable", "folder"), [("HF_HUB_CACHE", "x"), ("HF_HOME", "x/hub"), ("XDG_CACHE_HOME", "x/huggingface/hub")]
)
def test_the_cache_is_where_the_variables_say(hub, tmp_path, monkeypatch, variable, folder):
    monkeypatch.delenv("HF_HOME")
    assert ask("get=config.json")[0].startswith(f"{tmp_path}/.cache/huggingface/hub/models--owner--model/")
    monkeypatch.setenv(variable, "~/x")
    assert ask("get=config.json")[0].startswith(f"{tmp_path}/{folder}/models--owner--model/")
