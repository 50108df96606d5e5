"""Transfers that break, repeat, overlap and lie."""

import os
import random
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hub.client import ask, content, refused, start
from hub.mock_hub import Reply, etag_of

NAME = "model.safetensors"


def on_downloads(hub, *changes):
    """Applies each change to one download in turn; later downloads are sound."""
    pending = list(changes)
    hub.tamper = lambda request, reply: pending.pop(0)(reply) if request.server == "storage" and pending else reply


def cut_at(size, hold=None):
    return lambda reply: replace(reply, cut=size, hold=hold)


def damaged(reply):
    return replace(reply, body=reply.body[:-1] + bytes([reply.body[-1] ^ 1]))


def leftovers(cache):
    return [*cache.rglob("*.incomplete"), *cache.rglob("*.partial")]


def wait_for_bytes(cache, size):
    deadline = time.monotonic() + 60
    while not any(path.stat().st_size == size for path in cache.rglob("*.incomplete")):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_transfer_resumes_wherever_it_is_cut(hub, cache, weights):
    cuts = random.Random(1).choices(range(1, 100_000), k=10)
    on_downloads(hub, *map(cut_at, cuts))
    assert content(NAME) == weights
    assert [request.range for request in hub.downloads()] == [None, *(f"bytes={sum(cuts[:i])}-" for i in range(1, 11))]
    assert leftovers(cache) == []


def test_a_range_may_be_answered_with_the_whole_file(hub, weights):
    on_downloads(hub, cut_at(1000), lambda reply: Reply(200, {}, weights))
    assert content(NAME) == weights
    assert len(hub.downloads()) == 2


def test_a_stalled_transfer_is_taken_up_again(hub, weights, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    release = threading.Event()
    on_downloads(hub, cut_at(0, release))
    process = start(f"get={NAME}")
    assert Path(process.communicate(timeout=30)[0].strip()).read_bytes() == weights
    release.set()


def test_a_killed_download_is_resumed_by_the_next_process(hub, cache, weights):
    release = threading.Event()
    on_downloads(hub, cut_at(700_000, release))
    first = start(f"get={NAME}")
    wait_for_bytes(cache, 700_000)
    first.kill()
    first.communicate()
    release.set()
    assert "trainer prepare" in refused(f"get={NAME}", network="cache_only")
    output, messages = start(f"get={NAME}").communicate()
    assert Path(output.strip()).read_bytes() == weights
    assert "resuming at" in messages and hub.downloads()[-1].range == "bytes=700000-"
    assert leftovers(cache) == []


@pytest.mark.parametrize(("age", "sound", "ranges"), [(0, 1, [None]), (1, 1, ["bytes=5-"]), (1, 0, ["bytes=5-", None])])
def test_another_hosts_part_is_taken_only_once_idle_and_is_checked(hub, cache, weights, age, sound, ranges):
    part = cache / f"models--owner--model/blobs/{etag_of(weights)}.other-host.1.incomplete"
    part.parent.mkdir(parents=True)
    part.write_bytes(weights[:5] if sound else b"wrong")
    os.utime(part, (time.time() - 3600 * age,) * 2)
    assert content(NAME) == weights
    assert [request.range for request in hub.downloads()] == ranges


def test_every_kind_of_request_is_retried_when_the_server_is_busy(hub, weights):
    seen = set()

    def busy_at_first(request, reply):
        fresh = (request.method, request.path) not in seen
        seen.add((request.method, request.path))
        return Reply(429 if len(seen) % 2 else 503, {"Retry-After": "0"}, b"busy") if fresh else reply

    hub.tamper = busy_at_first
    assert content(NAME) == weights
    assert ask("list=*.json", network="cache_only") == ["config.json", "vocab.json"]


def test_damage_is_caught_by_the_checksum(hub, weights):
    on_downloads(hub, damaged)
    assert content(NAME) == weights


@pytest.mark.parametrize("name", [NAME, "config.json"])
def test_a_file_that_is_always_damaged_never_enters_the_cache(hub, cache, name):
    ask("commit")
    hub.tamper = lambda request, reply: damaged(reply) if reply.status == 200 else reply
    assert "checksum" in refused(f"get={name}")
    assert list(cache.glob("*/blobs/*")) == []


def test_a_server_cannot_send_more_than_it_announced(hub):
    on_downloads(hub, lambda reply: replace(reply, body=reply.body * 2))
    assert "than the 1500000 bytes" in refused(f"get={NAME}")


def test_a_file_larger_than_the_disk_is_refused_before_it_is_fetched(hub):
    hub.tamper = lambda request, reply: (
        replace(reply, headers={**reply.headers, "X-Linked-Size": 2**62}) if reply.status == 302 else reply
    )
    assert "larger disk" in refused(f"get={NAME}")
    assert hub.downloads() == []


def test_of_several_processes_one_downloads(hub, cache, weights):
    release = threading.Event()
    on_downloads(hub, cut_at(1000, release))
    processes = [start(f"get={NAME}")]
    wait_for_bytes(cache, 1000)
    processes += [start(f"get={NAME}") for _ in range(4)]
    assert all("Waiting for another process" in process.stderr.readline() for process in processes[1:])
    release.set()
    assert all(Path(process.communicate()[0].strip()).read_bytes() == weights for process in processes)
    assert [request.range for request in hub.downloads()] == [None, "bytes=1000-"]


def test_processes_are_safe_without_locks(hub, cache, weights):
    cache.mkdir(parents=True)
    (cache / ".locks").touch()
    together = threading.Barrier(4, timeout=60)
    on_downloads(hub, *[lambda reply: (together.wait(), reply)[1]] * 4)
    processes = [start(f"get={NAME}") for _ in range(4)]
    assert all(Path(process.communicate()[0].strip()).read_bytes() == weights for process in processes)
    assert len(hub.downloads()) == 4 and leftovers(cache) == []
