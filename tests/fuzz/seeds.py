"""Writes the fuzzers' first inputs. Usage: seeds.py FOLDER, which gains a folder for each fuzzer."""

import collections
import random
import runpy
import struct
import sys
import zipfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file


def states():
    torch.manual_seed(0)
    shared = torch.randn(3, 4).bfloat16()
    labelled = torch.ones(1)
    labelled.note = 2.5
    yield {"a": torch.nn.Parameter(torch.randn(2))}
    yield collections.OrderedDict(a=shared.T, b=shared[1:, ::2], c=shared[0].expand(2, 2, 4))
    yield {"mask": torch.ones(2, dtype=torch.bool), "scalar": labelled[0], "a": labelled, "empty": torch.ones(0)}


def safetensors(folder):
    for i, state in enumerate(states()):
        tensors = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
        save_file(tensors, folder / str(i), {"format": "pt"})


def torch_archive(folder):
    for i, state in enumerate(states()):
        torch.save(state, folder / f"legacy{i}", _use_new_zipfile_serialization=False, pickle_protocol=2 + i)
        torch.save(state, folder / f"zip{i}", pickle_protocol=2 + i)
        with (
            mock.patch("zipfile.ZIP64_LIMIT", 1),
            zipfile.ZipFile(folder / f"zip{i}") as source,
            zipfile.ZipFile(folder / f"zip64-{i}", "w") as wide,
        ):
            for name in source.namelist():
                wide.writestr(name, source.read(name))


def megatron(folder):
    for code, width in [(8, 2), (4, 4)]:
        arrays = struct.pack("<3i3q3q", 2, 0, 3, 0, 2 * width, 2 * width, 0, 2, 3)
        (folder / str(code)).write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 3) + arrays)


def jinja(folder):
    writers = runpy.run_path(str(Path(__file__).parents[1] / "support/random_templates.py"))
    for seed in range(400):
        (folder / str(seed)).write_text(
            writers["random_expression" if seed % 4 else "random_statements"](random.Random(seed))
        )


if __name__ == "__main__":
    for write in (safetensors, torch_archive, megatron, jinja):
        corpus = Path(sys.argv[1]) / write.__name__
        corpus.mkdir(parents=True, exist_ok=True)
        write(corpus)
