"""`--only-expected-skips`, on small suites in processes of their own."""

import os
import subprocess
import sys

import pytest

STRICT = "--only-expected-skips"
# Each way to skip, with a place for its reason.
SKIPS = {
    "body": "def test(): pytest.skip({!r})",
    "marker": "@pytest.mark.skipif(True, reason={!r})\ndef test(): pass",
    "fixture": "@pytest.fixture\ndef data(): pytest.skip({!r})\ndef test(data): pass",
    "module": "pytest.skip({!r}, allow_module_level=True)",
    "import": "pytest.importorskip('no_such_module', reason={!r})",
}


def run_suite(folder, reason, *flags):
    sources = {name: source.format(reason) for name, source in SKIPS.items()}
    sources["others"] = "def test(): pass\n@pytest.mark.xfail\ndef test_known(): assert False"
    for name, source in sources.items():
        (folder / f"test_{name}.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", *flags]
    command += ["-p", "support.external.expected_skips"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_unexpected_skip_fails_the_run_and_names_its_reason(tmp_path):
    run = run_suite(tmp_path, "the tool is absent", STRICT)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED
    assert "1 failed, 1 passed, 1 xfailed, 4 errors" in run.stdout
    assert run.stdout.count("\nUnexpected skip: the tool is absent (") == len(SKIPS)


@pytest.mark.parametrize(
    ("reason", "flags"),
    [("this CPU lacks avx2", [STRICT]), ("the tool is absent", [])],
    ids=["expected", "without the option"],
)
def test_other_skips_stay_skips(tmp_path, reason, flags):
    run = run_suite(tmp_path, reason, *flags)
    assert run.returncode == pytest.ExitCode.OK
    assert "1 passed, 5 skipped, 1 xfailed" in run.stdout
