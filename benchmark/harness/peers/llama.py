"""llama.cpp's library in a bare loop, with none of a server's costs."""

import ctypes
import functools
import logging
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from sglang_cohere.evals.loads import Prompts

# A token, its position, its sequence, and whether its logits are wanted.
_Entry = tuple[int, int, int, bool]
_BATCH = 2048
_MICRO_BATCH = 512
# With one sequence, sliding layers keep only one window.
_LONE_SEQUENCE = {"flash_attn_type": 0, "n_seq_max": 1}


@functools.cache
def quiet_llama() -> Any:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    return llama_cpp


class LlamaEngine:
    def __init__(self, path: str, threads: int, kv_tokens: int, **changes: int) -> None:
        llama = self._llama = quiet_llama()
        loading = llama.llama_model_default_params()
        # Read, not mapped, so that the weights count as its memory as ours do.
        if hasattr(llama, "LLAMA_LOAD_MODE_NONE"):
            loading.load_mode = llama.LLAMA_LOAD_MODE_NONE
        else:
            loading.use_mmap = False
        model = self._model = llama.llama_model_load_from_file(path.encode(), loading)
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self._settings = {
            "n_threads": threads,
            "n_threads_batch": threads,
            "n_ctx": kv_tokens,
            "n_batch": _BATCH,
            "n_ubatch": _MICRO_BATCH,
            "n_seq_max": 17,
            "flash_attn_type": 1,
            "kv_unified": True,  # So that sequences share a prefix without copying it.
            "swa_full": False,
            **changes,
        }
        context = llama.llama_context_default_params()
        for name, value in self._settings.items():
            setattr(context, name, value)
        self._context = llama.llama_init_from_model(model, context)
        if not self._context:
            raise RuntimeError(f"llama.cpp refused the settings {self._settings}.")
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def settings(self) -> str:
        build = self._llama.llama_print_system_info().decode().replace(" = 1 |", "").strip()
        chosen = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        return f"llama-cpp-python {self._llama.__version__}; {build}; {chosen}"

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        self._llama.llama_memory_clear(self._memory, False)
        started = time.perf_counter()
        tokens = self._greedy(_entries(prompts, 0))
        return time.perf_counter() - started, self.decode(prompts, tokens, steps)

    def decode(self, prompts: Prompts, tokens: list[int], steps: int) -> float:
        """The seconds for the steps after prompts that are in the cache."""
        started = time.perf_counter()
        for step in range(steps):
            tokens = self._greedy(
                (token, len(prompts[index]) + step, index, True)
                for index, token in enumerate(tokens)
            )
        return time.perf_counter() - started

    def close(self) -> None:
        self._llama.llama_free(self._context)
        self._llama.llama_model_free(self._model)

    def take_cache(self, other: "LlamaEngine") -> None:
        size = self._llama.llama_state_seq_get_size(other._context, 0)
        state = (ctypes.c_uint8 * size)()
        self._llama.llama_state_seq_get_data(other._context, state, size, 0)
        if not self._llama.llama_state_seq_set_data(self._context, state, size, 0):
            raise RuntimeError("llama.cpp refused the other model's KV cache.")

    def answer_after(self, prefix: list[int], questions: Prompts) -> float:
        started = time.perf_counter()
        self.logits_after(prefix, questions)
        return time.perf_counter() - started

    def logits_after(self, prefix: list[int], questions: Prompts) -> np.ndarray:
        """[question, vocabulary]. The prefix is computed once."""
        self._llama.llama_memory_clear(self._memory, False)
        shared = self._settings["n_seq_max"] - 1
        rows = []
        self._run((token, position, shared, False) for position, token in enumerate(prefix))
        for first in range(0, len(questions), shared):
            group = questions[first : first + shared]
            for index in range(len(group)):
                self._llama.llama_memory_seq_rm(self._memory, index, -1, -1)
                self._llama.llama_memory_seq_cp(self._memory, shared, index, -1, -1)
            rows += self._run(_entries(group, len(prefix)))
        return np.stack(rows)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """[position, vocabulary]."""
        self._llama.llama_memory_clear(self._memory, False)
        return np.stack(self._run((token, at, 0, True) for at, token in enumerate(tokens)))

    def _greedy(self, entries: Iterable[_Entry]) -> list[int]:
        return [int(row.argmax()) for row in self._run(entries)]

    def _run(self, entries: Iterable[_Entry]) -> list[np.ndarray]:
        batch = self._batch
        rows = []
        entries = list(entries)
        for first in range(0, len(entries), _BATCH):
            chunk = entries[first : first + _BATCH]
            batch.n_tokens = len(chunk)
            for i, entry in enumerate(chunk):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = entry
                batch.n_seq_id[i] = 1
            if status := self._llama.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode failed with status {status}.")
            for i in (i for i, entry in enumerate(chunk) if entry[3]):
                row = self._llama.llama_get_logits_ith(self._context, i)
                rows.append(np.ctypeslib.as_array(row, (self._vocabulary,)).copy())
        return rows


class TunedLlamaEngine(LlamaEngine):
    """Times decode after a long prompt without flash attention too, and keeps the faster.

    To spare a second long prefill, a thin model with the same KV shapes fills that cache.
    """

    def __init__(self, path: str, threads: int, kv_tokens: int, thin_path: str) -> None:
        super().__init__(path, threads, kv_tokens)
        self._paths = (thin_path, path)
        self._sizes = (threads, kv_tokens)

    def settings(self) -> str:
        return f"{super().settings()}; long decode also with {_LONE_SEQUENCE}"

    def prefill_and_decode(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        prefill, decode = super().prefill_and_decode(prompts, steps)
        if not steps or len(prompts[0]) <= _BATCH:
            return prefill, decode
        thin, real = (LlamaEngine(path, *self._sizes, **_LONE_SEQUENCE) for path in self._paths)
        thin.prefill_and_decode(prompts, 0)
        real.take_cache(thin)
        real.decode(prompts, [3], 1)  # Warms up.
        decode = min(decode, real.decode([[*prompts[0], 3]], [3], steps))
        thin.close()
        real.close()
        return prefill, decode


def _entries(prompts: Prompts, start: int) -> list[_Entry]:
    return [
        (token, start + offset, index, offset == len(prompt) - 1)
        for index, prompt in enumerate(prompts)
        for offset, token in enumerate(prompt)
    ]
