"""vLLM's CPU build through its offline interface, with none of a server's costs."""

import os

from harness.peers.prefix_caching import CachingEngine
from sglang_cohere.evals.loads import Prompts


class VllmEngine(CachingEngine):
    def __init__(self, path: str, threads: int, kv_tokens: int) -> None:
        # By default it keeps a core back for a server, and runs the model in another process.
        os.environ.update(VLLM_CPU_NUM_OF_RESERVED_CPU="0", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        os.environ.update(VLLM_CPU_KVCACHE_SPACE="2", OMP_NUM_THREADS=str(threads))
        import vllm

        self._vllm = vllm
        self._settings = {"dtype": "bfloat16", "max_model_len": kv_tokens, "enforce_eager": True}
        self._model = vllm.LLM(path, enable_prefix_caching=True, **self._settings)

    def settings(self) -> str:
        chosen = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        return f"vllm {self._vllm.__version__}; {chosen}, prefix caching, no reserved core"

    def generate(self, prompts: Prompts, new_tokens: int) -> None:
        sampling = self._vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        self._model.generate(requests, sampling, use_tqdm=False)

    def forget(self) -> None:
        self._model.reset_prefix_cache()
