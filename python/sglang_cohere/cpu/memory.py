"""Memory for the kernels."""

import contextlib
import ctypes
import math
import mmap
import weakref

import torch
from torch import Tensor, nn

# The bytes that each model of this process maps from a file. The system counts them as free.
mapped_weights: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


def huge_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros on huge pages where the system has them. A page takes memory once it is written."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel built without huge pages refuses the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def touch_pages(data: Tensor) -> None:
    """Reads a byte of each page, so that a file's pages are mapped before they are needed."""
    whole = torch.empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    whole[:: mmap.PAGESIZE].sum()


def release_pages(data: Tensor) -> None:
    """Gives back the whole pages among these bytes of `huge_zeros`. They read as zeros again."""
    start = data.data_ptr() + -data.data_ptr() % mmap.PAGESIZE
    size = (data.data_ptr() + data.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, in gaps that later allocations do not fit."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
