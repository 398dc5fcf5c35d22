"""OpenVINO GenAI's continuous batching, with none of a server's costs."""

import os
import subprocess
from pathlib import Path

from harness.peers.prefix_caching import CachingEngine
from sglang_cohere.evals.loads import Prompts

# OpenVINO then sends no usage statistics.
_NO_TELEMETRY = {"CI": "true"}


def ensure_exported(python: str, checkpoint: Path, width: str) -> Path:
    """The checkpoint in OpenVINO's own format, with symmetric codes in every layer."""
    from sglang_cohere.weights.cache import cache_folder, new_folder

    folder = cache_folder() / "openvino" / f"{checkpoint.name}-{width}"
    if not folder.exists():
        command = [python, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        command += ["--model", str(checkpoint), "--task", "text-generation-with-past"]
        command += ["--weight-format", width, "--sym", "--disable-convert-tokenizer"]
        command += ["--ratio", "1", "--all-layers"] if width == "int4" else []
        with new_folder(folder) as staging:
            subprocess.run([*command, str(staging)], check=True, env=os.environ | _NO_TELEMETRY)
    return folder


class OpenVinoEngine(CachingEngine):
    def __init__(self, folder: str, threads: int, _kv_tokens: int) -> None:
        os.environ.update(_NO_TELEMETRY)
        import openvino_genai

        self._genai = openvino_genai
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = 512
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            folder, scheduling, "CPU", {"INFERENCE_NUM_THREADS": threads}
        )

    def settings(self) -> str:
        return f"openvino-genai {self._genai.__version__}; prefix caching, chunks of 512"

    def generate(self, prompts: Prompts, new_tokens: int) -> None:
        import numpy as np
        import openvino

        greedy = self._genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = self._pipeline.generate(inputs, [greedy] * len(prompts))
        if any(len(result.m_generation_ids[0]) != new_tokens for result in results):
            raise RuntimeError("OpenVINO ended a reply early.")

    def forget(self) -> None:
        """It cannot empty its cache. No load repeats another's prompts."""
