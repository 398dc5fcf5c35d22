import os
import subprocess
import sys
from pathlib import Path

import pytest


def demo(*arguments, **env):
    command = [Path(sys.executable).with_name("sglang-cohere"), "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})


@pytest.mark.usefixtures("twin")
def test_demo_without_mmlu_chats_and_says_what_is_a_stand_in(tmp_path):
    run = demo(SGLANG_COHERE_MMLU_DIR=str(tmp_path / "absent"), HF_HUB_OFFLINE="1")
    assert run.returncode == 0, run.stderr
    assert "This is a stand-in, not a Cohere model" in run.stdout
    assert "blue" in run.stdout.split("Model:")[1].lower()
    assert "not MMLU" in run.stdout
    assert "too small to beat chance" in run.stdout
    assert "sglang-cohere twin --lean" in run.stdout


@pytest.mark.slow
def test_demo_serves_a_given_model_with_its_flags_and_scores_mmlu(twin, mmlu_folder):
    run = demo(twin, "--context-length", "9000", SGLANG_COHERE_MMLU_DIR=str(mmlu_folder))
    assert run.returncode == 0, run.stderr
    assert "positions of config.json to 9000" in run.stdout
    assert "MMLU, a sample" in run.stdout
