"""Every environment variable of sglang-cohere. docs/serving.md says what each one does."""

import contextlib
import math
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


@dataclass(frozen=True)
class Gigabytes(Variable):
    default: int

    def bytes(self) -> int:
        value = self.text() or self.default
        with contextlib.suppress(ValueError):
            if 0 < (size := float(value) * 1e9) < math.inf:
                return math.ceil(size)
        raise ValueError(
            f"{self.name}={value} is not a positive number of gigabytes, such as {self.default}. "
            f"{self.name.removesuffix('_GB')}=0 switches the cache off."
        )


CHECK_MEMORY = Switch("SGLANG_COHERE_CHECK_MEMORY", default=True)
FORK = Switch("SGLANG_COHERE_FORK", default=True)
SHARED_KV = Switch("SGLANG_COHERE_SHARED_KV", default=True)
TRITON = Switch("SGLANG_COHERE_TRITON", default=True)
TRUST_CONTROL_TOKENS = Switch("SGLANG_COHERE_TRUST_CONTROL_TOKENS", default=False)

ISA = Variable("SGLANG_COHERE_ISA")
MMLU_DIR = Variable("SGLANG_COHERE_MMLU_DIR")
ORIGINS = Variable("SGLANG_COHERE_ORIGINS")
PACKED_CACHE = Variable("SGLANG_COHERE_PACKED_CACHE")
PROMPT_CACHE = Variable("SGLANG_COHERE_PROMPT_CACHE")

# Command R7B in bfloat16 and in every --quantization, with room to spare.
PACKED_CACHE_GB = Gigabytes("SGLANG_COHERE_PACKED_CACHE_GB", default=50)
# All of Command R7B's context.
PROMPT_CACHE_GB = Gigabytes("SGLANG_COHERE_PROMPT_CACHE_GB", default=20)


def check_switches() -> None:
    """Lets a bad value stop the start, and not the first request that reads it."""
    for variable in globals().values():
        if isinstance(variable, Switch):
            variable.is_on()
