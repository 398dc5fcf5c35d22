"""`--only-expected-skips` fails a test that skips for a reason which is not listed here."""

import re

import pytest

# A skip's reason must begin with one of these patterns. What scripts/test or .ci/run installs is
# not listed, so that a broken set-up cannot pass by skipping.
EXPECTED = (
    "needs a GPU",
    "this GPU has no ",
    "this CPU lacks ",
    "llama.cpp is not built",
    "scripts/sanitize runs this",
    "SGLANG_COHERE_TEST_DATA does not name ",
    "SGLANG_COHERE_TEST_MODEL does not name ",
    # The Hugging Face Hub is out of reach.
    r"\S+ cannot be downloaded: ",
    "MMLU is not in .*, and the download failed ",
)


def pytest_addoption(parser):
    parser.addoption("--only-expected-skips", action="store_true", help="what .ci/run passes")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _failed_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _failed_if_unexpected((yield), collector.config)


def _failed_if_unexpected(report, config):
    # pytest reports an expected failure as a skip too.
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and config.getoption("only_expected_skips"):
        file, line, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not any(re.match(pattern, reason) for pattern in EXPECTED):
            report.outcome = "failed"
            report.longrepr = (
                f"Unexpected skip: {reason} ({file}:{line}). Mend its cause, or add the reason to "
                "test/support/external/expected_skips.py."
            )
    return report
