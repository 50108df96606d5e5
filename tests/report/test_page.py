"""report.html and `trainer report`, in a browser."""

import json
import random

import pytest
from report.text_runs import AWKWARD, read_samples, text_config
from selenium.webdriver import ActionChains
from support.experiments import read_metrics, train
from support.programs import trainer
from support.reruns import settings

PLOTS = ["loss", "eval_perplexity", "lr", "grad_norm", "tokens_per_second", "peak_memory_bytes"]


def each(browser, selector, attribute="textContent"):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(e => e.{attribute})", selector
    )


def show(browser, page, width=1200):
    browser.set_window_size(width, 900)
    browser.get(page.as_uri())
    assert not any("NaN" in svg or "Infinity" in svg for svg in each(browser, "svg", "innerHTML"))
    assert browser.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")
    assert each(browser, "[src], [href]") == []


def heights(browser, selector):
    """Of the points of each such line, from the plot's top."""
    return [
        [float(point.split(",")[1]) for point in line.split()]
        for line in each(browser, selector, "getAttribute('points')")
    ]


def write_run(folder, rows):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    config = text_config(folder, data={"cache": str(folder / "cache")})
    train(config)
    train(config, *settings(f"output={folder}/<i>&lt;", "optimizer.lr=0.02", "lora.rank=2"))
    return folder / "run", folder / "<i>&lt;"


def test_a_run_s_page_plots_its_metrics_and_shows_its_samples_as_text(browser, runs):
    show(browser, runs[0] / "report.html")
    assert each(browser, ".plot", "id") == PLOTS
    losses = [row["loss"] for row in read_metrics(runs[0])]
    [line] = heights(browser, "#loss .mean")
    assert [(y - line[0]) / (line[-1] - line[0]) for y in line] == pytest.approx(
        [(loss - losses[0]) / (losses[-1] - losses[0]) for loss in losses], abs=0.01
    )
    assert len(each(browser, "#loss .dot")) == 2 and len(each(browser, "#peak_memory_bytes .planned")) == 1
    assert "step 6 of 6" in each(browser, ".overview")[0]
    assert each(browser, ".sample b") == 3 * ["The quick"] + 3 * [
        AWKWARD.replace("\x1b", r"\x1b").replace("\x9b", r"\xc2\x9b")
    ]
    assert len(each(browser, ".sample")) == len(read_samples(runs[0]))

    ActionChains(browser).move_to_element(browser.find_element("css selector", "#loss svg")).perform()
    assert f"{losses[2]:.4g} step 3" in each(browser, "#loss .tip")[0]


def test_the_command_writes_the_page_that_the_run_kept_up(runs, tmp_path):
    trainer("report", runs[0], cwd=tmp_path)
    assert (tmp_path / "report.html").read_text() == (runs[0] / "report.html").read_text()


def test_runs_are_overlaid_and_their_differences_listed(browser, runs, tmp_path):
    trainer("report", *runs, "--output", tmp_path / "both.html")
    show(browser, tmp_path / "both.html", width=500)
    assert each(browser, ".overview .run") == [str(run) for run in runs]
    rows = {key: values for key, *values in each(browser, "#differences tr", "innerText.trim().split('\\t')")}
    assert rows["optimizer.lr"] == ["0.01", "0.02"] and rows["lora.rank"] == ["–", "2"] and "train.seed" not in rows
    assert len(heights(browser, "#loss .mean")) == 2
    browser.find_element("css selector", ".overview input").click()
    assert len(heights(browser, "#loss .mean")) == 1


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(browser, tmp_path):
    generator = random.Random(0)
    rows = [{"step": step, "loss": 2 + generator.random()} for step in range(1, 100_001)]
    rows[54_320]["loss"], rows[777]["loss"] = 50, 0.01
    trainer("report", write_run(tmp_path / "long", rows), cwd=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 100_000
    show(browser, tmp_path / "report.html")
    for first, last, *figures in json.loads(each(browser, "#data")[0])[0]["loss"]:
        values = [row["loss"] for row in rows[first - 1 : last]]
        assert figures == pytest.approx([sum(values) / len(values), min(values), max(values)], rel=1e-5)
    assert min(heights(browser, "#loss .range")[0]) < 10 < 200 < min(heights(browser, "#loss .mean")[0])
    browser.find_element("css selector", "#loss button").click()
    assert {"0.01", "1", "100"} <= set(each(browser, "#loss text"))


def test_rows_of_a_private_run_plot_epsilon_and_nothing_else(browser, tmp_path):
    trainer("report", write_run(tmp_path / "run", [{"step": 1, "lr": 0, "epsilon": 0.50001}]), cwd=tmp_path)
    show(browser, tmp_path / "report.html")
    assert each(browser, ".plot", "id") == ["epsilon", "lr"]
    assert each(browser, ".overview dt") == ["Epsilon"]
    assert each(browser, ".overview dd") == ["0.5001"]


def test_metrics_as_an_editor_saves_them_give_the_same_page(tmp_path):
    run = write_run(tmp_path / "run", [{"step": step, "loss": 1 / step, "grad_norm": None} for step in (1, 2, 3)])
    trainer("report", run, "-o", tmp_path / "clean.html")
    path = run / "metrics.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    assert "warning" not in trainer("report", run, "-o", tmp_path / "saved.html").stderr
    assert (tmp_path / "saved.html").read_text() == (tmp_path / "clean.html").read_text()
    path.write_text('{"step": 1, "loss": 1}\n[oops\n{"step": 2, "lo')
    assert f"{path}:2 is not" in trainer("report", run, "-o", tmp_path / "saved.html").stderr


def test_the_command_replaces_nothing_but_a_report(runs, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "is not a report" in trainer("report", runs[0], cwd=tmp_path, status=2).stderr
    assert (tmp_path / "report.html").read_text() == "mine"
    assert "metrics.jsonl" in trainer("report", tmp_path, "-o", tmp_path / "new.html", status=2).stderr


def test_each_validation_source_has_a_plot_and_its_name_stays_text(browser, tmp_path):
    rows = [{"step": step, "eval_loss": 2, "eval_losses": {"<i>a": 3 / step, "b": step}} for step in (1, 2)]
    trainer("report", write_run(tmp_path / "run", rows), cwd=tmp_path)
    show(browser, tmp_path / "report.html")
    assert each(browser, ".plot h3") == ["Validation loss on <i>a", "Validation loss on b"]
    (falling,), (rising,) = (heights(browser, f"#source_{index} .mean") for index in (0, 1))
    assert falling[0] < falling[1] and rising[0] > rising[1]
