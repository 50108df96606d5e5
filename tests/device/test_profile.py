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


def planned_tables(*settings, ranks=1):
    """For each table of `plan --profile` on an H100, each row's calls, milliseconds and further figures."""
    flags = ["plan", "--profile", "--device=h100", f"--ranks={ranks}"]
    text = demo("unused", *flags, settings=["device=cuda", *settings]).stdout
    return [
        {
            name: (int(calls or 0), float(ms), *map(float, rest.split()))
            for name, calls, ms, rest in re.findall(r"^(\S.*?) +(\d*) +(\d+\.\d+) +[\d.]+%(.*)", table, re.MULTILINE)
        }
        for table in text.split("\nCompute stream")
    ]


def test_a_plan_counts_the_flops_of_uneven_micro_batches_and_adds_up():
    kernels, kinds, instructions = planned_tables("train={batch_size: 50, micro_batch_size: 16}")
    flops = 6 * 50 * LENGTH * (LAYERS * 12 * WIDTH**2 + VOCABULARY * WIDTH)
    assert kinds["products"][2] == pytest.approx(flops / 1e9, abs=1e-3)
    for table in (kernels, kinds, instructions):
        calls, milliseconds, *_ = table.pop("total")
        assert calls == sum(row[0] for row in table.values())
        assert milliseconds == pytest.approx(sum(row[1] for row in table.values()), abs=0.03)
    assert not any("others" in name for name in kernels)


def test_a_plan_profiles_every_round_of_a_private_step():
    def attention(records):
        settings = [
            "privacy.epsilon=8",
            "data.validation=null",
            f"train={{batch_size: {records}, micro_batch_size: 2}}",
        ]
        kernels, kinds, _ = planned_tables(*settings)
        return kinds["attention"][0], kernels["AddNoise"][0]

    one_round, three_rounds = attention(2), attention(6)
    assert one_round[0] == 2 * LAYERS
    assert three_rounds == (3 * one_round[0], one_round[1])


def test_a_plan_shows_collectives_and_offloading():
    kernels, *_ = planned_tables("parallel.sharding=zero3", "memory.offload=optimizer", ranks=2)
    assert {"collective on transfer", "copy on inbound", "copy on outbound"} <= kernels.keys()
