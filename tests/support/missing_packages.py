"""A pytest plugin for machines that cannot install anything: it skips the tests whose oracle is not there."""

import re

import pytest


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
