"""Whole runs for scripts/gpu-check.sh, which names this file: pytest does not find it by itself."""

import functools
import json

import pytest
from support.programs import DEVICE, ON_GPU, ROOT, mpirun, trainer

MODELS = {
    "gptj": "{family: gptj, layers: 2, hidden: 512, heads: 2, mlp: 512, context: 128, tokenizer: bytes}",
    "llama": "{family: llama, layers: 2, hidden: 256, heads: 4, kv_heads: 2, mlp: 512, context: 128, tokenizer: bytes}",
}
LORA = "lora={rank: 8, targets: all-linear}"
FLASH, CUDNN = "cuda.attention=flash", "cuda.attention=cudnn"
# The model, the ranks, what changes the result, and what must not.
FEATURES = {
    "plain": ("gptj", 1, (), (FLASH, "cuda.graphs=false")),
    "graphs": ("gptj", 1, (), (FLASH,)),
    "cudnn-256": ("gptj", 1, (), (CUDNN, "memory.recompute=light", "memory.recomputed_blocks=1")),
    "cudnn-64": ("llama", 1, (), (CUDNN, "cuda.graphs=false")),
    "cudnn-64-graphs": ("llama", 1, (), (CUDNN,)),
    "documents": ("llama", 1, ("data.packing=documents", "model.dropout=0.1"), ()),
    "fp32": ("gptj", 1, ("train.precision=fp32",), ()),
    "fp16": ("llama", 1, ("train.precision=fp16",), ()),
    "fp8": ("gptj", 1, ("train.precision=fp8",), ()),
    "bf16-state": ("gptj", 1, ("optimizer.state=bf16",), ()),
    "offload": ("gptj", 1, (), ("memory.offload=optimizer",)),
    "offload-to-disk": ("gptj", 1, (), ("memory={offload: all, offload_path: shelf, recompute: full}",)),
    "lora": ("llama", 1, (LORA,), ()),
    "nf4": ("llama", 1, (LORA, "lora.base=nf4"), ()),
    "dp-sgd": ("llama", 1, ("privacy={epsilon: null, noise_multiplier: 0.001}", "train.batch_size=16"), ()),
    "zero3": ("gptj", 2, (), ("parallel.sharding=zero3",)),
    "tensor": ("gptj", 2, (), ("parallel.tensor=2",)),
    "pipeline": ("gptj", 2, (), ("parallel.pipeline=2",)),
}
PYTHIA = "family: neox, layers: 24, hidden: 2048, heads: 16, vocabulary: 50304"
GPTJ = "family: gptj, layers: 4, hidden: 4096, heads: 16, rotary: 64, vocabulary: 50400"
LARGE = {
    "pythia-1.4b": (PYTHIA, ()),
    "gptj-blocks": (GPTJ, ("train.micro_batch_size=1", "train.batch_size=32")),
    "gptj-blocks-fp8": (GPTJ, ("train.precision=fp8",)),
    "gptj-blocks-offload": (GPTJ, ("memory.offload=optimizer",)),
    "short-documents": (GPTJ, ("data.packing=documents",)),
}


def run(folder, name, *settings, command="train", flags=(), ranks=1):
    """Returns the finished process."""
    words = [command, "--config=config.yaml", *flags, *(f"--set={each}" for each in (f"output={name}", *settings))]
    start = trainer if ranks == 1 else functools.partial(mpirun, ranks, "trainer")
    return start(*words, cwd=folder)


def column(output, key):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A config that learns lines of this repository's headers."""
    folder = tmp_path_factory.mktemp("gpu")
    lines = [line for file in sorted(ROOT.glob("lib/*/*.h")) for line in file.read_text().splitlines() if line]
    for name, part in {"train": lines, "validation": lines[::100]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in part))
    config = {
        "output": "run",
        "device": DEVICE,
        "data": {"train": "train.jsonl", "validation": "validation.jsonl", "cache": "cache"},
        "train": {"steps": 8, "batch_size": 4, "micro_batch_size": 2, "precision": "bf16"},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every": "never"},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


@functools.cache
def loss_on_cpu(folder, name, *settings):
    run(folder, name, "device=cpu", *settings)
    return column(folder / name, "eval_loss")[-1]


@pytest.mark.parametrize("name", FEATURES)
def test_feature_learns_what_it_learns_on_the_cpu(folder, name):
    model, ranks, experiment, layout = FEATURES[name]
    before = loss_on_cpu(folder, model, f"model={MODELS[model]}", "train.steps=1", "optimizer.lr=1e-6")
    experiment = (f"model.path={model}/model", *experiment)
    expected = loss_on_cpu(folder, f"cpu-{name if len(experiment) > 1 else model}", *experiment)
    log = run(folder, name, *experiment, *layout, ranks=ranks).stderr
    print(log)
    assert before - expected > 0.1
    # Private batches are drawn afresh in each run.
    tolerance = 0.3 if name == "dp-sgd" else 0.05
    assert column(folder / name, "eval_loss")[-1] == pytest.approx(expected, abs=tolerance * (before - expected))
    if "does not offer it" in log and CUDNN in layout:
        pytest.skip("cuDNN does not serve this card and head size")
    assert not [words for words in ("CUDA graphs", "not cuDNN, since row", "set aside") if words in log]
    assert CUDNN not in layout or not ON_GPU or "Attention: cuDNN" in log


@pytest.mark.parametrize("name", LARGE)
def test_memory_stays_within_the_forecast_and_stops_growing(folder, name):
    """The count is the card's own, so nothing else may use it meanwhile."""
    shape, settings = LARGE[name]
    model = f"{{{shape}, context: 2048, tokenizer: bytes}}" if ON_GPU else MODELS["llama"]
    settings = (f"model={model}", "optimizer.lr=1e-5", *settings)
    planned = json.loads(run(folder, name, *settings, command="plan", flags=["--json"]).stdout)["peak_memory_bytes"]
    run(folder, name, *settings)
    held = column(folder / name, "peak_memory_bytes")
    print(f"{name}: planned {planned:,} bytes; held after each step: {held}")
    assert held[-1] <= planned <= held[-1] + 2 * 2**30
    # Where shapes differ from step to step, libraries go on loading kernels.
    assert held[-1] - held[3] <= (0 if ON_GPU and name != "short-documents" else 64 * 2**20)
