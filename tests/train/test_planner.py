"""What `trainer plan` knows of GPUs and their links, and what `auto` makes of it."""

import json
import re

import pytest
import yaml
from support.programs import trainer

GIB = 1 << 30
GPTJ = {"family": "gptj", "layers": 28, "hidden": 4096, "heads": 16, "vocabulary": 50400, "context": 2048, "rotary": 64}
QWEN = {"family": "qwen2", "layers": 24, "hidden": 896, "heads": 14, "kv_heads": 2, "mlp": 4864}
QWEN |= {"vocabulary": 151936, "context": 1024, "tied": True}
TINY = {"family": "gptj", "layers": 2, "hidden": 256, "heads": 4, "vocabulary": 1024, "context": 128}


@pytest.fixture
def run_plan(tmp_path):
    def run(model, *words, **options):
        """Words with no leading dashes are settings."""
        path = tmp_path / "run.yaml"
        path.write_text(yaml.safe_dump({"output": "none", "model": model, "data": {"train": "absent.txt"}}))
        return trainer("plan", "--config", path, *(w if w[:2] == "--" else f"--set={w}" for w in words), **options)

    return run


@pytest.fixture
def plan(run_plan):
    return lambda model, *words: json.loads(run_plan(model, "--json", *words).stdout)


def speed(found):
    return found["estimated_tokens_per_second"]


@pytest.mark.parametrize(
    ("device", "gibibytes", "precision"),
    [
        ("t4", 15, "fp16"),
        ("v100", 16, "fp16"),
        ("a10g", 22.5, "bf16"),
        ("l4", 22.5, "bf16"),
        ("a6000", 48, "bf16"),
        ("rtx-3090", 24, "bf16"),
        ("RTX-5090", 31.8, "bf16"),
        ("b200", 179, "bf16"),
        ("a100-pcie-80gb", 80, "bf16"),
        ("NVIDIA H100 PCIe", 79.6, "bf16"),
    ],
)
def test_a_listed_gpu_has_its_memory_and_precision(plan, device, gibibytes, precision):
    found = plan(TINY, f"--device={device}")
    assert found["memory_limit_bytes"] / GIB == pytest.approx(gibibytes, abs=0.1)
    assert found["config"]["train"]["precision"] == precision


def test_any_other_gpu_is_described_by_its_memory_and_rates(plan):
    figures = ["--memory=48GiB", "--tflops=155", "--memory-bandwidth=768GB/s"]
    found = plan(TINY, "--device=new-card", *figures)
    assert found["memory_limit_bytes"] == 48 * GIB
    assert speed(found) == pytest.approx(speed(plan(TINY, "--device=a6000")))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device=new-card", "--memory=48GiB"], "describe it with --memory, --tflops and --memory-bandwidth"),
        (["--device=a100-64gb"], 'there is no device "a100-64gb"'),
        (["--device=cpu", "--tflops=100"], "describe a GPU"),
        (["--device=h100", "--tflops=nan"], "nan is not from"),
        (["--device=h100", "--link-bandwidth=20"], "is not a size with a unit"),
        (["--device=h100", "--ranks=6", "--ranks-per-host=4"], "does not divide"),
        (["--device=a10g", "train.precision=fp8"], "needs compute capability 8.9"),
        (["--device=t4", "train.precision=bf16"], "use fp16"),
    ],
)
def test_hardware_that_cannot_be_planned_for(run_plan, words, message):
    assert message in run_plan(TINY, *words, status=2).stderr


def test_slow_links_get_another_layout_than_nvlink(plan):
    job = [GPTJ | {"layers": 8}, "--ranks=8", "--device=a100-40gb", "train.batch_size=128", "memory.limit=20GiB"]
    nvlink, pcie = plan(*job)["config"], plan(*job, "--link-bandwidth=5GB")
    forced = [f"parallel.sharding={nvlink['parallel']['sharding']}", f"memory.wave={nvlink['memory']['wave']}"]
    forced.append(f"train.micro_batch_size={nvlink['train']['micro_batch_size']}")
    assert speed(pcie) > 1.1 * speed(plan(*job, "--link-bandwidth=5GB", *forced))


def test_a_pcie_board_is_not_given_nvlink(plan):
    job = [GPTJ | {"layers": 4}, "--ranks=8", "parallel.tensor=8", "train.batch_size=1"]
    assert speed(plan(*job, "--device=a100-pcie-40gb")) < 0.6 * speed(plan(*job, "--device=a100-40gb"))


def test_auto_leaves_a_margin_for_nccl_unless_it_is_given_a_limit(plan):
    job = [GPTJ | {"layers": 4}, "--ranks=2", "--device=a100-80gb", "train.batch_size=8"]
    roomy = plan(*job)["peak_memory_bytes"]
    memory = roomy + GIB // 4
    assert plan(*job, f"--memory={memory}")["peak_memory_bytes"] <= memory - GIB
    assert plan(*job, f"--memory={memory}", f"memory.limit={memory}")["peak_memory_bytes"] == roomy


def test_a_large_vocabulary_gets_larger_chunks_of_logits(plan):
    job = [QWEN, "--device=h100", "train.batch_size=16"]
    chosen = plan(*job)
    assert chosen["config"]["memory"]["logits"] in ("2GiB", "4GiB")
    assert speed(chosen) > 1.05 * speed(plan(*job, "memory.logits=512MiB"))


def test_a_recorded_layout_without_logits_keeps_the_chunk_that_it_had(plan):
    """Release 09bb4d2 recorded every other choice."""
    job = [QWEN, "--device=h100", "train.batch_size=16"]
    config = plan(*job)["config"]
    recorded = [f"{name}={json.dumps(config[name])}" for name in ("parallel", "train", "memory")]
    assert plan(*job, *recorded)["config"] == config
    assert plan(*job, *recorded, "memory.logits=auto")["config"]["memory"]["logits"] == "512MiB"


def test_offloading_gptj_recomputes_no_more_than_pays(plan):
    job = [GPTJ, "--device=h100", "train.batch_size=32", "memory.limit=79GiB"]
    chosen = plan(*job)
    memory = chosen["config"]["memory"]
    assert memory["offload"] == "optimizer"
    assert memory["recompute"] != "full"
    assert speed(chosen) > speed(plan(*job, "memory.recompute=full"))


def test_a_host_needs_room_only_for_the_units_that_are_offloaded(plan, run_plan):
    job = [GPTJ | {"layers": 8}, "--device=rtx-4090", "train.batch_size=1"]
    found = plan(*job, "--host-memory=15GiB")
    assert found["fits"] and found["config"]["memory"]["offload"] == "optimizer"
    text = run_plan(*job, "--host-memory=1GiB").stdout
    assert re.search(r"peak .*: it fits\n +host memory .* of 1.00 GiB: IT DOES NOT FIT", text)


def test_uneven_micro_batches_cost_only_the_sequences_that_they_hold(plan):
    job = [GPTJ | {"layers": 2}, "--device=h100", "train.batch_size=10"]
    assert speed(plan(*job, "train.micro_batch_size=9")) == pytest.approx(speed(plan(*job, "train.micro_batch_size=5")))
