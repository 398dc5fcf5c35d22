"""transformers in a bare loop, which is faster than its `generate`."""

import copy
import time
from typing import Any

import torch
import transformers

from sglang_cohere.evals.loads import Prompts


class TransformersEngine:
    def __init__(self, path: str, threads: int, kv_tokens: int) -> None:
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        for parameter in self._model.eval().parameters():
            parameter.data = parameter.data.clone()  # Out of the mapped file, as for the others.

    def settings(self) -> str:
        attention = self._model.config._attn_implementation
        return f"transformers {transformers.__version__}; bfloat16, {attention}, last logits only"

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        started = time.perf_counter()
        state = self._step(torch.tensor(prompts), None)
        prefilled = time.perf_counter()
        for _ in range(steps):
            state = self._step(*state)
        return prefilled - started, time.perf_counter() - prefilled

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        started = time.perf_counter()
        _, cache = self._step(torch.tensor([prefix]), None)
        for question in questions:
            self._step(torch.tensor([question]), copy.deepcopy(cache))
        return time.perf_counter() - started

    @torch.no_grad()
    def _step(self, tokens: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        output = self._model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(-1), output.past_key_values
