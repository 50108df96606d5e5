"""Whole runs for scripts/gpu-check.sh, which names this file: pytest does not find it by itself."""

import functools
import json
import re

import pytest
from support.programs import DEVICE, ON_GPU, ROOT, mpirun, trainer

MODELS = {
    "gptj": "{family: gptj, layers: 2, hidden: 512, heads: 2, mlp: 512, context: 128, tokenizer: bytes}",
    "llama": "{family: llama, layers: 2, hidden: 256, heads: 4, kv_heads: 2, mlp: 512, context: 128, tokenizer: bytes}",
    "experts": "{family: qwen2_moe, layers: 2, hidden: 256, heads: 4, mlp: 64, context: 128, tokenizer: bytes}",
}
DOCUMENTS = "data.packing=documents"
LORA = "lora={rank: 8, targets: all-linear}"
FLASH, CUDNN = "cuda.attention=flash", "cuda.attention=cudnn"
# The model, the ranks, what changes the result, and what must not.
FEATURES = {
    "plain": ("gptj", 1, (), (FLASH, "cuda.graphs=false")),
    "graphs": ("gptj", 1, (), (FLASH,)),
    "cudnn-256": ("gptj", 1, (), (CUDNN, "memory.recompute=light", "memory.recomputed_blocks=1")),
    "cudnn-64": ("llama", 1, (), (CUDNN, "cuda.graphs=false")),
    "cudnn-64-graphs": ("llama", 1, (), (CUDNN,)),
    "cudnn-documents": ("llama", 1, (DOCUMENTS,), (CUDNN,)),
    "documents": ("llama", 1, (DOCUMENTS, "model.dropout=0.1"), (FLASH,)),
    "fp32": ("gptj", 1, ("train.precision=fp32",), ()),
    "fp16": ("llama", 1, ("train.precision=fp16",), ()),
    "fp8": ("gptj", 1, ("train.precision=fp8",), ()),
    "bf16-state": ("gptj", 1, ("optimizer.state=bf16",), ()),
    "offload": ("gptj", 1, (), ("memory.offload=optimizer",)),
    "offload-to-disk": ("gptj", 1, (), ("memory={offload: all, offload_path: shelf, recompute: full}",)),
    "mlp-chunks": ("gptj", 1, (), ("memory={recompute: full, mlp_chunk: 96}",)),
    "lora": ("llama", 1, (LORA,), ()),
    "nf4": ("llama", 1, (LORA, "lora.base=nf4"), ()),
    "dp-sgd": ("llama", 1, ("privacy={epsilon: null, noise_multiplier: 0.001}", "train.batch_size=16"), ()),
    "experts": ("experts", 1, ("model.router_loss=0.01",), ()),
    "experts-fp32": ("experts", 1, ("train.precision=fp32",), ()),
    "experts-nf4": ("experts", 1, (LORA, "lora.base=nf4"), ()),
    "expert-parallel": ("experts", 2, (), ("parallel.expert=2",)),
    "zero3": ("gptj", 2, (), ("parallel.sharding=zero3",)),
    "tensor": ("gptj", 2, (), ("parallel.tensor=2",)),
    "context": ("llama", 2, (DOCUMENTS,), ("parallel.context=2",)),
    "pipeline": ("gptj", 2, (), ("parallel.pipeline=2",)),
}
QUICK = ("cudnn-256", "cudnn-documents", "fp8", "nf4", "dp-sgd", "experts")
PYTHIA = "family: neox, layers: 24, hidden: 2048, heads: 16, vocabulary: 50304"
GPTJ = "family: gptj, layers: 4, hidden: 4096, heads: 16, rotary: 64, vocabulary: 50400"
LARGE = {
    "pythia-1.4b": (PYTHIA, ()),
    "gptj-blocks": (GPTJ, ("train.micro_batch_size=1", "train.batch_size=32")),
    "gptj-blocks-fp8": (GPTJ, ("train.precision=fp8",)),
    "gptj-blocks-offload": (GPTJ, ("memory.offload=optimizer",)),
    "short-documents": (GPTJ, (DOCUMENTS,)),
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
    held_out = lines[::100]
    # A private run refuses validation rows that it also trains on.
    lines = [line for line in lines if line not in held_out]
    for name, part in {"train": lines, "validation": held_out}.items():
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


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in FEATURES])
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
    assert not [words for words in ("CUDA graphs", "self-test") if words in log]
    if ON_GPU and CUDNN in layout and ("not cuDNN" in log or "Attention: cuDNN" not in log):
        # On Hopper, cuDNN is known to have all these shapes.
        assert not re.search(r"\bH[12]00\b", log)
        pytest.skip("cuDNN does not support this card and shape")


@pytest.mark.quick
def test_feature_of_decoding_in_one_graph_continues_as_the_cpu_does(tmp_path, folder):
    """The model has learnt one text by heart, so no choice of a token is close, and each depends on those before."""
    text = "the cat sat on the mat, and the rat sat on the hat; then the bat sat on the cat."
    (tmp_path / "text.jsonl").write_text((json.dumps({"text": text}) + "\n") * 64)
    model = "{family: llama, layers: 2, hidden: 128, heads: 4, kv_heads: 2, mlp: 256, context: 128, tokenizer: bytes}"
    data = (f"data.train={tmp_path / 'text.jsonl'}", f"data.validation={tmp_path / 'text.jsonl'}", DOCUMENTS)
    training = ("train={steps: 150, batch_size: 2, precision: fp32}", "optimizer.lr=3e-3")
    run(folder, "by-heart", "device=cpu", f"model={model}", *data, *training)
    flags = ("--model", folder / "by-heart", "--prompt", text[:10], "--device", DEVICE)
    done = trainer("generate", *flags, "--precision", "bf16")
    assert done.stdout == text + "\n"
    assert "CUDA graph" not in done.stderr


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
    # An H100 has been seen to take 6 MiB at step 5. Where shapes differ, libraries also go on loading kernels.
    assert held[-1] - held[3] <= (16 if ON_GPU and name != "short-documents" else 64) * 2**20
