"""Every environment variable of sglang-cohere. docs/serving.md says what each one does."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    name: str

    def text(self) -> str:
        """Empty if the variable is not set."""
        return os.environ.get(self.name, "")


@dataclass(frozen=True)
class Switch(Variable):
    default: bool

    def is_on(self) -> bool:
        value = self.text()
        if value not in ("", "0", "1"):
            raise ValueError(f"{self.name} is {value!r}. Set it to 1 for on, or to 0 for off.")
        return value == "1" if value else self.default


CHECK_MEMORY = Switch("SGLANG_COHERE_CHECK_MEMORY", default=True)
FORK = Switch("SGLANG_COHERE_FORK", default=True)
SHARED_KV = Switch("SGLANG_COHERE_SHARED_KV", default=True)
TRITON = Switch("SGLANG_COHERE_TRITON", default=True)
TRUST_CONTROL_TOKENS = Switch("SGLANG_COHERE_TRUST_CONTROL_TOKENS", default=False)

ISA = Variable("SGLANG_COHERE_ISA")
MMLU_DIR = Variable("SGLANG_COHERE_MMLU_DIR")
ORIGINS = Variable("SGLANG_COHERE_ORIGINS")
PACKED_CACHE = Variable("SGLANG_COHERE_PACKED_CACHE")
PACKED_CACHE_GB = Variable("SGLANG_COHERE_PACKED_CACHE_GB")


def check_switches() -> None:
    """Lets a bad value stop the start, and not the first request that reads it."""
    for variable in globals().values():
        if isinstance(variable, Switch):
            variable.is_on()
