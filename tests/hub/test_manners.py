"""Rate limits, revisions with slashes, and credentials that must never be shown."""

import base64
import json
import time

import pytest
from hub.client import arguments, ask, refused
from hub.mock_hub import Reply
from huggingface_hub.utils import parse_hf_uri
from support.programs import run, trainer

SECRET = "Wombat7741"
TOKEN = "hf_" + "Wombat7741" * 3 + "abcd"


def test_a_rate_limit_is_waited_out(hub):
    times = []

    def limit(request, reply):
        times.append(time.monotonic())
        return Reply(429, {"RateLimit": '"resolvers";r=0;t=2'}) if times[-1] < times[0] + 2 else reply

    hub.tamper = limit
    log = run("hub_client", *arguments(["commit"])).stderr
    assert log.count("rate limit") == 1
    assert "HF_TOKEN" in log and "trying again in 3s" in log


def test_a_hub_that_stays_at_its_limit_is_not_called_unreachable(hub):
    hub.tamper = lambda request, reply: Reply(429)
    message = refused("commit")
    assert "rate limit" in message and "HF_TOKEN" in message and "unreachable" not in message


@pytest.mark.parametrize(
    "revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "refs/pr/3", "my%2fbranch", "v1.0"]
)
def test_a_data_sets_revision_is_read_as_huggingface_hub_reads_it(hub, monkeypatch, revision):
    path = f"hf://datasets/owner/name@{revision}/default/a@1.jsonl"
    parsed = parse_hf_uri(path)
    hub.publish(f"datasets/{parsed.id}", {parsed.path_in_repo: b'{"text": "ab"}'}, parsed.revision)
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert trainer("tokenize", "--tokenizer", "bytes", path).stdout == "[97,98]\n"


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}%40{SECRET}", f"{SECRET}/{SECRET}@{SECRET}"])
def test_an_endpoints_login_goes_to_the_hub_alone(hub, monkeypatch, password):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("://", f"://name:{password}@"))
    ask("weights")
    login = "Basic " + base64.b64encode(f"name:{password.replace('%40', '@')}".encode()).decode()
    assert {(each.server, each.authorization) for each in hub.requests} == {("hub", login), ("storage", None)}
    assert SECRET not in refused("commit", name="owner/other")
    hub.tamper = lambda request, reply: Reply(403, {"X-Error-Code": "GatedRepo"})
    assert SECRET not in refused("commit", name="owner/other")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_ENDPOINT", "name:SECRET@HOST"),
        ("HF_ENDPOINT", "ftp://name:SECRET@HOST"),
        ("HF_ENDPOINT", "http://SECRET@HOST"),
        ("HF_TOKEN", "SECRET"),
        ("http_proxy", "http://name:SECRET@HOST"),
        ("http_proxy", "name:SECRET x@HOST"),
        ("http_proxy", "gopher://name:SECRET@HOST"),
    ],
)
def test_no_failure_shows_a_credential(hub, monkeypatch, name, value):
    """The mock is the proxy too, and quotes a token that it is sent."""
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("http_proxy", hub.url)
    monkeypatch.setenv(name, value.replace("SECRET", SECRET).replace("HOST", hub.url.removeprefix("http://")))
    hub.tamper = lambda request, reply: Reply(403, {"X-Error-Message": f"bad {request.authorization}"})
    assert SECRET not in refused("commit")


@pytest.mark.parametrize(
    "setting",
    [
        f"model.path=https://name:{SECRET}@example.org/owner/model",
        f"model.revision={TOKEN}",
        f"data.train=[a.txt, 'https://example.org/a.jsonl?signature={SECRET}']",
        f"data.validation=s3://{SECRET}@bucket/a.jsonl",
        f"model.token={TOKEN}",
        f"train.steps={TOKEN}",
    ],
)
def test_a_credential_in_a_config_is_refused_unseen(tmp_path, setting):
    (tmp_path / "run.yaml").write_text(json.dumps({"output": "o", "model": {"path": "m"}, "data": {"train": "t"}}))
    done = trainer("check", "--config", tmp_path / "run.yaml", "--set", setting, status=2)
    assert setting.partition("=")[0] in done.stderr
    assert SECRET not in done.stdout + done.stderr
