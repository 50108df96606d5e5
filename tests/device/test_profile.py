"""--profile on a run, and on a plan."""

import collections
import json
import re

import pytest
from support.programs import DEVICE, ROOT, mpirun, trainer

# The demo: two GPT-J blocks of width 128 with four heads, and 257 tokens in its vocabulary.
LAYERS, WIDTH, VOCABULARY, LENGTH, BATCH = 2, 128, 257, 32, 4
SETTINGS = [f"device={DEVICE}", f"data.sequence_length={LENGTH}", f"train.batch_size={BATCH}", "optimizer.warmup=0"]
SETTINGS += ["train.steps=4", "data.validation=0.002", "train.precision=fp32", "memory.recompute=none"]


def demo(output, *flags, settings=(), ranks=1, **options):
    words = [*flags, "--config=configs/demo.yaml", *(f"--set={s}" for s in (f"output={output}", *SETTINGS, *settings))]
    return trainer(*words, cwd=ROOT, **options) if ranks == 1 else mpirun(ranks, "trainer", *words, cwd=ROOT, **options)


def losses(output):
    return re.findall(r'"loss":([^,]+)', (output / "metrics.jsonl").read_text())


def test_the_trace_holds_each_ranks_whole_step_and_changes_no_result(tmp_path):
    log = demo(tmp_path / "run", "--profile", ranks=2).stderr
    assert all(words in log for words in ("Step 3 took", "all_gather on transfer", "by instruction", "Rank 1: compute"))
    events = json.loads((tmp_path / "run/profile.json").read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert {(0, "compute"), (1, "compute"), (0, "transfer"), (1, "transfer")} <= {(r, n) for (r, _), n in names.items()}

    flops = collections.Counter()
    for lane in names:
        spans = [e for e in events if e["ph"] == "X" and (e["pid"], e["tid"]) == lane]
        end, instruction_end = 0, 0
        for span in spans:
            assert span["dur"] >= 0 and span["ts"] >= end - 0.01
            if span["cat"] == "instruction":
                instruction_end = span["ts"] + span["dur"]
                continue
            end = span["ts"] + span["dur"]
            flops[span["cat"]] += span["args"]["flops"]
            assert span["cat"] not in ("products", "attention", "collectives") or end <= instruction_end + 0.01
    # The last token of a sequence has no target, and so does not reach the head.
    assert flops["products"] == 6 * BATCH * (LENGTH * LAYERS * 12 * WIDTH**2 + (LENGTH - 1) * VOCABULARY * WIDTH)
    assert flops["attention"] == 7 * 2 * BATCH * LAYERS * WIDTH * LENGTH * (LENGTH + 1) // 2

    demo(tmp_path / "plain", ranks=2)
    assert not (tmp_path / "plain/profile.json").exists()
    found, expected = ([float(loss) for loss in losses(tmp_path / name)] for name in ("run", "plain"))
    assert found == pytest.approx(expected, rel=0 if DEVICE == "cpu" else 1e-4, abs=0)


def test_a_short_run_profiles_its_last_step(tmp_path):
    assert "Step 1 took" in demo(tmp_path / "run", "--profile", settings=["train.steps=1"]).stderr


def test_a_private_run_is_not_profiled(tmp_path):
    message = demo(tmp_path / "run", "--profile", settings=["privacy.epsilon=8"], status=2).stderr
    assert "forbids --profile" in message
    assert not (tmp_path / "run").exists()


def counted(layers):
    """Calls, and GFLOP or GB, for each kernel of GPT-J-6B with so many blocks."""
    model = f"model={{layers: {layers}, hidden: 4096, heads: 16, rotary: 64, context: 2048}}"
    settings = [model, "device=cuda", "data.sequence_length=2048", "train={batch_size: 1, precision: bf16}"]
    text = demo("unused", "plan", "--profile", "--device=h100", settings=settings).stdout
    rows = re.findall(r"^(\S.*?) +(\d+) +[\d.]+ +[\d.]+% +([\d.]+)", text.split("\nCompute stream")[0], re.MULTILINE)
    return {name: (int(calls), float(amount)) for name, calls, amount in rows}


def test_the_docs_table_of_a_block_is_what_the_plan_counts():
    one, two = counted(1), counted(2)
    block = {name: (calls - one[name][0], amount - one[name][1]) for name, (calls, amount) in two.items()}
    rows = re.findall(
        r"^\| `(.+?)`.*?\| (\d+) \| *([\d.]*) *\| *([\d.]*) *\|", (ROOT / "docs/gpu.md").read_text(), re.M
    )
    documented = {name: (int(calls), float(flops or 0) + float(size or 0) / 1e3) for name, calls, flops, size in rows}
    assert documented.keys() == {name for name, (calls, _) in block.items() if calls} - {"Update", "Sum"}
    for name, figures in documented.items():
        assert figures == pytest.approx(block[name], rel=2e-3, abs=2e-3), name
