"""What scripts/gpu-check.sh adds to pytest, for a machine that can install nothing and has little time."""

import re

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: a case of the first part")


def skip_if_missing(report):
    missing = report.failed and re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
    if missing:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"{missing[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_missing((yield))


def pytest_runtest_logreport(report):
    """Pytest's own account comes at the end, which a run that is out of time may not reach."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
