"""What a launch on a GPU tells SGLang's own storage. That storage itself needs CUDA."""

import os
import stat
from pathlib import Path

import pytest

from sglang_cohere.evals.random_model import SMALL
from support.host.resolving import in_fresh_process, prompt_cache_on_a_gpu
from support.models import write_model


def test_each_model_and_format_gets_a_private_folder_of_its_own(tmp_path):
    def launch(*flags):
        return in_fresh_process(prompt_cache_on_a_gpu, str(model), str(tmp_path / "cache"), flags)

    model = write_model(tmp_path / "model", SMALL)
    flags, folder, size = launch()
    assert (flags, size) == ([True, "file", False], str(20 * 10**9))
    assert stat.S_IMODE(Path(folder).parent.stat().st_mode) == 0o700
    folders = [launch()[1], launch("--kv-cache-dtype", "fp8_e5m2")[1]]
    os.utime(next(model.glob("*.safetensors")))
    assert [one == folder for one in (*folders, launch()[1])] == [True, False, False]
    with pytest.raises(ValueError, match="does not work with LoRA on a GPU"):
        launch("--enable-lora")
