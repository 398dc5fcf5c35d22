"""How an engine with a prefix cache is timed, when all it offers is to generate."""

import abc
import time

from sglang_cohere.evals.loads import Prompts


class CachingEngine(abc.ABC):
    @abc.abstractmethod
    def generate(self, prompts: Prompts, new_tokens: int) -> None: ...

    @abc.abstractmethod
    def forget(self) -> None: ...

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        self.forget()
        prefill = self._seconds(prompts, 1)
        if not steps:
            return prefill, 0
        # Both runs find their prompts in the prefix cache, so they differ by the steps alone.
        first_token = min(self._seconds(prompts, 1) for _ in range(2))
        return prefill, self._seconds(prompts, 1 + steps) - first_token

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        self.forget()
        first, *others = (prefix + question for question in questions)
        return self._seconds([first], 1) + self._seconds(others, 1)

    def _seconds(self, prompts: Prompts, new_tokens: int) -> float:
        started = time.perf_counter()
        self.generate(prompts, new_tokens)
        return time.perf_counter() - started
