"""The rules that keep the folders of lib apart. docs/architecture.md gives the reasons."""

import re
from collections import Counter
from pathlib import PurePosixPath

import pytest
from support.programs import ROOT

# A folder may include itself and the rows above its own.
LAYERS = [
    ["base"],
    ["config", "hub", "jinja", "text"],
    ["families", "importers", "readers", "report"],
    ["chat"],
    ["examples", "weights"],
    ["token_cache"],
    ["data"],
    ["device"],
    ["kernels", "comm"],
    ["model", "self_test"],
    ["state"],
    ["checkpoint", "privacy", "schedule"],
    ["engine", "inputs"],
    ["planner"],
    ["run"],
    ["output"],
    ["generate", "diagnose"],
    ["train"],
]
ROW = {folder: row for row, folders in enumerate(LAYERS) for folder in folders}
CUDA_FOLDERS = {"device", "kernels", "comm"}
WHOLE_CONFIG_FOLDERS = {"config", "importers", "inputs", "apps", *(name for name in ROW if ROW[name] >= ROW["planner"])}

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">]+)[">]', re.MULTILINE)
CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:if|elif)(?:\\\n|.)*", re.MULTILINE)
LIBTORCH = ("torch/", "ATen/", "c10/")


def folder_of(path):
    """The folder of lib that holds a file, or "apps"."""
    parts = PurePosixPath(path).parts
    return parts[1] if parts[0] == "lib" else parts[0]


def included(path, sources):
    """The project's files that `path` includes."""
    names = INCLUDE.findall(sources[path])
    candidates = (f"{folder}/{name}" for name in names for folder in ("lib", PurePosixPath(path).parent))
    return {candidate for candidate in candidates if candidate in sources}


def reached(path, sources):
    seen, pending = {path}, [path]
    while pending:
        fresh = included(pending.pop(), sources) - seen
        seen |= fresh
        pending += fresh
    return seen


def layering_faults(path, sources):
    folder = folder_of(path)
    if folder not in {*ROW, "apps"}:
        return [f"{path}: lib/{folder} is on no row of LAYERS"]
    faults = []
    for name in INCLUDE.findall(sources[path]):
        other = name.split("/")[0]
        if ".." in name.split("/") or (other in ROW and other != folder and ROW[other] >= ROW.get(folder, len(LAYERS))):
            faults.append(f"{path} includes {name}, which is not on a row above its own")
    return faults


def libtorch_faults(path, sources):
    folder = folder_of(path)
    if folder != "apps" and ROW.get(folder, 0) >= ROW["device"]:
        return []
    return [
        f"{path} must compile without LibTorch, but {file} includes {name}"
        for file in sorted(reached(path, sources))
        for name in INCLUDE.findall(sources[file])
        if name.startswith(LIBTORCH)
    ]


def cuda_faults(path, sources):
    if folder_of(path) in CUDA_FOLDERS:
        return []
    conditions = [line for line in CONDITION.findall(sources[path]) if re.search("CUDA|NCCL|NVCC", line)]
    return [f"{path}: {line}" for line in conditions if (path, line) != ("lib/base/host_device.h", "#ifdef __CUDACC__")]


def config_faults(path, sources):
    if folder_of(path) in WHOLE_CONFIG_FOLDERS or "lib/config/run_config.h" not in reached(path, sources):
        return []
    return [f"{path} sees the whole config; pass it the section that it needs"]


@pytest.fixture(scope="module")
def sources():
    files = [file for top in ("lib", "apps") for file in (ROOT / top).rglob("*")]
    found = {str(f.relative_to(ROOT)): f.read_text() for f in files if f.suffix in (".h", ".cpp", ".cu", ".cuh")}
    assert "lib/config/run_config.h" in found
    return found


@pytest.mark.parametrize("rule", [layering_faults, libtorch_faults, cuda_faults, config_faults])
def test_the_project_keeps_the_rule(rule, sources):
    assert [fault for path in sources for fault in rule(path, sources)] == []


@pytest.mark.parametrize(
    ("rule", "path", "text"),
    [
        (layering_faults, "lib/hub/a.cpp", '#include "text/tokenizer.h"'),
        (layering_faults, "lib/model/a.h", "# include <state/store.h>"),
        (layering_faults, "lib/model/a.h", '#include "../state/store.h"'),
        (layering_faults, "lib/misc/a.h", ""),
        (libtorch_faults, "lib/data/a.cpp", "#include <ATen/ATen.h>"),
        (libtorch_faults, "apps/trainer/a.cpp", '#include "train/tensors.h"'),
        (cuda_faults, "lib/model/a.cpp", "#if defined(A) || \\\n  defined(TRAINER_CUDA)"),
        (cuda_faults, "apps/trainer/a.cpp", "#ifndef TRAINER_CUDA"),
        (config_faults, "lib/data/a.cpp", '#include "config/parse.h"'),
    ],
)
def test_the_rule_catches_a_breach(rule, path, text):
    others = {
        "lib/train/tensors.h": "#include <c10/core/Device.h>",
        "lib/config/parse.h": '#include "config/run_config.h"',
        "lib/config/run_config.h": "",
    }
    assert len(rule(path, {**others, path: text})) == 1


def test_no_folder_of_lib_has_over_30_files(sources):
    counts = Counter(PurePosixPath(path).parent for path in sources if path.startswith("lib/"))
    assert {str(folder): count for folder, count in counts.items() if count > 30} == {}
