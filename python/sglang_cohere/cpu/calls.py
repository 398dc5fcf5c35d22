"""Kernel calls that are checked once, and made any number of times with one crossing into C."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

from sglang_cohere.cpu.abi import Kernel, Library

Step = Callable[[], object]
# The `Call` of csrc/abi.h.
_CALL = struct.Struct("qP")


@dataclass(frozen=True, slots=True)
class KernelCalls:
    library: Library
    table: bytes
    keep: object
    """Whatever owns the memory that the table points to."""

    def __call__(self) -> None:
        self.library.call("sc_run", self.table, len(self.table) // _CALL.size)


def bind_call(
    library: Library, kernel: Kernel, arguments: ctypes.Structure, keep: object
) -> KernelCalls:
    return KernelCalls(library, _CALL.pack(kernel, ctypes.addressof(arguments)), (arguments, keep))


def beside_previous(product: Step) -> Step:
    """Lets a product run together with the one before it. Neither may touch the other's result."""
    if not isinstance(product, KernelCalls):
        return product
    _, arguments = _CALL.unpack(product.table)
    return replace(product, table=_CALL.pack(Kernel.MULTIPLY_BESIDE, arguments))


def in_sequence(steps: Iterable[Step]) -> Step:
    """One step for all of them. Kernel calls that follow each other become one."""
    merged: list[Step] = []
    for kind, run in itertools.groupby(steps, type):
        if kind is KernelCalls:
            calls = cast(list[KernelCalls], list(run))
            table = b"".join([one.table for one in calls])
            merged.append(KernelCalls(calls[0].library, table, calls))
        else:
            merged += run
    return merged[0] if len(merged) == 1 else lambda: [step() for step in merged]
