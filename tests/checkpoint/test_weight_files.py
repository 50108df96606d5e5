"""Weight files that PyTorch, safetensors and Transformers wrote, read and written again by lib/checkpoint."""

import collections
import json
import os
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.programs import run
from transformers import AutoConfig, AutoModelForCausalLM

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FOREIGN = {"mask", "ids"}


def copy(folder, to="fp32", slice_size=1 << 20, shard_bytes=1 << 40, status=0):
    (folder / "out").mkdir(exist_ok=True)
    return run("weights_probe", folder, folder / "out", to, slice_size, shard_bytes, status=status)


def assert_copied(folder, state, to="fp32", **options):
    left_out = {line.split()[0] for line in copy(folder, to, **options).stdout.splitlines()}
    assert left_out == FOREIGN & state.keys()
    copied = load_file(folder / "out/model.safetensors")
    assert copied.keys() == state.keys() - FOREIGN
    for name, tensor in copied.items():
        expected = state[name].detach()
        expected = expected.float().to(TYPES[to]) if expected.is_floating_point() else expected
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, msg=name)


def refusal(folder):
    return copy(folder, status=2).stderr


def awkward_state():
    torch.manual_seed(0)
    shared = torch.randn(12, 10)
    labelled = torch.randn(3)
    labelled.note = "an attribute"
    parameter = torch.nn.Parameter(torch.randn(2))
    parameter.note = 1.5
    state = collections.OrderedDict(
        whole=shared,
        tied=shared,
        rows=shared[3:7],
        columns=shared[:, 2:9:3],
        transposed=shared.T,
        expanded=shared[1].expand(4, 10),
        parameter=torch.nn.Parameter(torch.randn(5, 3).half()),
        labelled=labelled,
        labelled_parameter=parameter,
        scalar=torch.tensor(2.5, dtype=torch.float64),
        empty=torch.zeros(0, 4),
        mask=torch.ones(3, 3, dtype=torch.bool),
        ids=torch.arange(5),
        bytes=torch.arange(7, dtype=torch.uint8),
        short=torch.arange(-3, 4, dtype=torch.int16),
    )
    state._metadata = {"": {"version": 1}}
    state.update({f"слой.{i}": torch.randn(i % 4 + 1).bfloat16() for i in range(100)})
    return state


def save_bin(state, folder, zipped=True, **options):
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped, **options)
    return folder / "pytorch_model.bin"


def rezip(path, change=lambda name, content: content, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("to", TYPES)
def test_safetensors(tmp_path, to):
    state = {name: tensor.detach().contiguous().clone() for name, tensor in awkward_state().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_copied(tmp_path, state, to, slice_size=7)


@pytest.mark.parametrize(("to", "protocol", "container"), [("fp32", 2, collections.OrderedDict), ("bf16", 4, dict)])
@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save(tmp_path, zipped, to, protocol, container):
    state = awkward_state()
    save_bin(state if container is type(state) else container(state), tmp_path, zipped, pickle_protocol=protocol)
    assert_copied(tmp_path, state, to, slice_size=7)


def test_zip64(tmp_path, monkeypatch):
    state = awkward_state()
    path = save_bin(state, tmp_path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 30)
    rezip(path)
    assert b"PK\x06\x06" in path.read_bytes()
    assert_copied(tmp_path, state)


@pytest.mark.parametrize("slice_size", [997, 1 << 20])
def test_any_view_is_read_in_slices(tmp_path, slice_size):
    choose = random.Random(slice_size)
    storage = torch.randn(600_000, generator=torch.Generator().manual_seed(0))
    state = {"transposed": storage.view(200, 3000).T, "narrow": storage.view(200, 3000)[:, 5:9], "flat": storage}
    for i in range(100):
        shape = [choose.choice([1, 2, 3, 7, 12]) for _ in range(choose.randint(1, 4))]
        strides = [choose.choice([0, 1, 2, 12, 150, 13000]) for _ in shape]
        state[f"view{i}"] = storage.as_strided(shape, strides, choose.randrange(1000))
    save_bin(state, tmp_path)
    assert_copied(tmp_path, state, "bf16", slice_size=slice_size)


def test_shards_pass_between_transformers_and_us(tmp_path):
    config = AutoConfig.for_model("gptj", n_layer=2, n_embd=16, n_head=2, rotary_dim=4, vocab_size=300)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path, max_shard_size=10_000)
    copy(tmp_path, shard_bytes=9000)
    assert len(list(tmp_path.glob("model-*"))) > 2
    assert len(list(tmp_path.glob("out/model-*"))) > 2
    config.save_pretrained(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_sharded_bin_behind_the_links_of_the_hub_cache(tmp_path):
    state = {"a": torch.randn(3), "b": torch.randn(2, 2)}
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name, tensor in state.items():
        torch.save({name: tensor}, tmp_path / f"blob-{name}")
        (snapshot / f"{name}.bin").symlink_to(f"../blob-{name}")
    (snapshot / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}))
    assert_copied(snapshot, state)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_not_executed(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save_bin({"weight": MakesAFolder()}, tmp_path, zipped)
    assert '"weight", which is not a dense tensor but a call of posix.mkdir' in refusal(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: {"state_dict": {"a": torch.ones(1)}}, '"state_dict", which is not a dense tensor'),
        (lambda: {"a": torch.ones(2).to_sparse()}, '"a", which is not a dense tensor'),
        (lambda: {"a": torch.ones(2)._neg_view()}, "a as a negated"),
        (lambda: torch.nn.Linear(1, 1), "does not hold a dict"),
        (lambda: [torch.ones(1)], "does not hold a dict"),
    ],
)
def test_other_objects_are_refused(tmp_path, content, message):
    save_bin(content(), tmp_path)
    assert message in refusal(tmp_path)


def test_damaged_archives_are_named(tmp_path):
    state = {"only": torch.ones(100)}
    path = save_bin(state, tmp_path, zipped=False)
    os.truncate(path, path.stat().st_size - 1)
    assert "tensor only of shape [100] does not fit" in refusal(tmp_path)
    os.truncate(save_bin(state, tmp_path), 900)
    assert "pytorch_model.bin is cut short" in refusal(tmp_path)
    rezip(save_bin(state, tmp_path), lambda name, content: content[:-4] if name.endswith("data/0") else content)
    assert "tensor only of shape [100] does not fit" in refusal(tmp_path)
    rezip(save_bin(state, tmp_path), lambda name, content: b"big" if name.endswith("byteorder") else content)
    assert "big-endian" in refusal(tmp_path)
    rezip(save_bin(state, tmp_path), compression=zipfile.ZIP_DEFLATED)
    assert "has compressed members" in refusal(tmp_path)
