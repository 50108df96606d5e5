"""What the benchmark makes of timings: ratios, verdicts, the stored results, and the page with its plot."""

import copy
import json
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest
import torch
from support.programs import ROOT
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(ROOT / "scripts"))
from benchmark.cases import CASES  # noqa: E402
from benchmark.contenders import CONTENDERS  # noqa: E402
from benchmark.machine import Machine  # noqa: E402
from benchmark.peer_model import tune  # noqa: E402
from benchmark.results import Figures, Record, load, save  # noqa: E402
from benchmark.suites import SUITES  # noqa: E402
from benchmark.tables import BEGIN, END, markdown  # noqa: E402

MACHINE = Machine("A processor, 2 cores", 1, "torch 2", {"fp32": {"PyTorch": 2e11, "oneDNN": 4e11}})
SVG = "{http://www.w3.org/2000/svg}"


def records_with(case, samples, **fields):
    contenders = {name: Figures(2, "now", each, 2**30, 10.0, **fields) for name, each in samples.items()}
    return {case: Record(CASES[case], MACHINE, contenders)}


def full_records():
    samples = {"trainer": [380, 400, 420], "fsdp2": [100], "deepspeed-2": [150, 170], "transformers": [320]}
    return records_with("gptj-178m", samples)


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmark", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT / "scripts", capture_output=True, text=True)


def test_goals_are_judged_against_the_fastest_peer_and_the_best_library():
    text = markdown([SUITES["full"]], full_records())
    assert "| DeepSpeed ZeRO-2 | 2.50x | 2.24 to 2.80 | 2x | met |" in text
    assert "| Transformers | 1.25x | 1.19 to 1.31 | 1.5x | **short** |" in text
    assert "| the GEMM rate | 0.84x | 0.80 to 0.88 | 0.85x | **short** |" in text
    assert "| FSDP2 | 2 | 100 | (1) | 4.00x | 21% | 1,024 |" in text


def test_fewer_seconds_are_faster():
    records = records_with("first-step", {"trainer-single": [2], "transformers": [12]})
    assert "| 6.00x | 6.00 to 6.00 | 5x | met |" in markdown([SUITES["start"]], records)


def test_a_rate_is_judged_on_an_h100_and_for_its_own_case_only():
    records = records_with("gpu-pythia-160m", {"trainer-single": [360_000], "tuned": [300_000]})
    assert "480,000" not in markdown([SUITES["gpu"]], records)
    records["gpu-pythia-160m"].machine = replace(MACHINE, name="NVIDIA H100 80GB HBM3")
    text = markdown([SUITES["gpu"]], records)
    assert "| `gpu-pythia-160m` | trainer | 480,000 tokens/s | 0.75x | 0.75 to 0.75 | 1x | **short** |" in text
    assert text.count(" tokens/s | 0") == 1
    assert "| Transformers, tuned | 2 | 300,000 | (1) | 1.20x |" in text


def test_the_tuned_peer_gives_gptj_the_gradients_of_its_eager_attention():
    case = CASES["gpu-gptj-6b"].miniature()
    torch.manual_seed(0)
    eager = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.model.config(), initializer_range=0.3))
    tuned = copy.deepcopy(eager)
    tune(tuned, case)
    ids = torch.randint(case.model.vocabulary, (2, 16))
    with torch.profiler.profile() as profile:
        for model in (eager, tuned):
            model(input_ids=ids, labels=ids).loss.backward()
    assert sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events()) == case.model.layers
    for ours, theirs in zip(tuned.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("case", "parameters"),
    [("gpu-llama3-8b", 8_030_261_248), ("gpu-qwen2.5-7b", 7_615_616_512), ("gpu-qwen2.5-0.5b", 494_032_768)],
)
def test_a_shape_has_the_published_models_parameters(case, parameters):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CASES[case].model.config()))
    assert model.num_parameters() == parameters


def test_a_peer_with_another_first_loss_gives_no_ratio():
    records = full_records()
    records["gptj-178m"].contenders["deepspeed-2"].answer = 10.001
    text = markdown([SUITES["full"]], records)
    assert "| DeepSpeed ZeRO-2 | 2 | failed |" in text
    assert "| FSDP2 | 4.00x |" in text


def test_attention_and_memory_are_found_by_difference():
    records = {}
    for length in (1024, 8192):
        seconds = 1e-3 + 6 * 4 * length * 512 / 3e11
        records |= records_with(f"length-{length}", {"trainer-single": [1 / seconds]})
        records[f"length-{length}"].contenders["trainer-single"].peak_memory_bytes += length * 50 * 1024
    assert "| 8,192 | 50 | 75% |" in markdown([SUITES["long"]], records)


def test_stored_results_come_back_unless_their_case_has_changed(tmp_path):
    save(full_records(), tmp_path / "results.json")
    assert load(tmp_path / "results.json", CASES) == full_records()
    assert load(tmp_path / "results.json", {"gptj-178m": replace(CASES["gptj-178m"], batch=4)}) == {}


def test_the_page_is_rewritten_between_its_markers_with_a_plot_to_scale(tmp_path):
    save(full_records(), tmp_path / "results.json")
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{BEGIN}\nstale\n{END}\nAfter\n")
    done = benchmark("--stored", "--json", "--cache", tmp_path, "--write", page)
    assert json.loads(done.stdout)["gptj-178m"]["contenders"]["fsdp2"]["trainer_ratio"] == 4
    text = page.read_text()
    assert text.startswith(f"Before\n{BEGIN}\n") and text.endswith(f"\n{END}\nAfter\n")
    assert "stale" not in text and "(page.svg)" in text and "2.50x" in text
    row = "| FSDP2 | 2 | 100 | (1) | 4.00x | 21% | 1,024 |"
    assert row not in text and row in (tmp_path / "results.md").read_text()
    assert MACHINE.name in text
    plot = ElementTree.parse(tmp_path / "page.svg")
    axis = {label.text: float(label.get("x")) for label in plot.iter(f"{SVG}text")}
    dots = [float(dot.get("cx")) for dot in plot.iter(f"{SVG}circle")]
    assert len(dots) == 3
    assert 2 ** ((dots[0] - axis["1x"]) / (axis["2x"] - axis["1x"])) == pytest.approx(2.5, abs=0.01)


@pytest.mark.parametrize(("flags", "reason"), [([], "needs the lines"), (["--ours"], "not kept")])
def test_a_page_that_cannot_be_written_is_refused_before_any_timing(tmp_path, flags, reason):
    (tmp_path / "page.md").write_text("No markers\n")
    done = benchmark(*flags, "--cache", tmp_path, "--write", tmp_path / "page.md")
    assert done.returncode == 2 and reason in done.stderr


def test_every_suite_names_contenders_that_can_run_its_cases():
    for suite in SUITES.values():
        assert all(CONTENDERS[name].can_run(CASES[case]) for case, names in suite.cases.items() for name in names)
        assert all(name in CONTENDERS for goal in suite.goals for name in [goal.ours, *goal.others])
        assert all(rate.ours in suite.cases[rate.case] for rate in suite.rates)


@pytest.mark.parametrize("case", ["gptj-178m", "pythia-160m", "smollm2-135m", "gpu-qwen2.5-0.5b"])
def test_the_counted_parameters_are_those_of_transformers_linear_layers(case):
    shape = CASES[case].model
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config()))
    linear = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    assert shape.gemm_parameters() == sum(module.weight.numel() for module in linear)
