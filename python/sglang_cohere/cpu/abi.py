"""The structures of csrc/abi.h."""

import ctypes
import enum
from collections.abc import Mapping
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_uint8, c_void_p

import torch
from torch import Tensor

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FP8_DTYPES = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 4}
CACHE_DTYPES = DTYPES | FP8_DTYPES | {torch.int8: 5}
FACTOR_DTYPES = DTYPES | {torch.float8_e4m3fn: 3, torch.int8: 5}
# The kernels' dtype for integer codes of each width in bits.
INTEGER_DTYPES = {8: 5, 4: 6, 5: 7, 6: 8}
TABLE_DTYPE = 9
FINE_TABLE_DTYPE = 10
BYTE_TABLE_DTYPE = 11
_KEPT_SIZES = 16


class Epilogue(enum.IntEnum):
    STORE = 0
    ADD = 1
    SWIGLU = 2
    GATE = 3
    GELU = 4


class Rounding(enum.IntEnum):
    """Attention's two kernels round differently. Each gives a query the same bits in any batch."""

    AS_FASTEST = 0
    AS_PREFILL = 1
    AS_DECODE = 2


class Kernel(enum.IntEnum):
    MULTIPLY = 0
    MULTIPLY_BESIDE = 1
    RUN_EXPERTS = 2
    PREPARE_HEADS = 3
    ATTEND = 4


class Nibbles:
    """The dtypes of factors that take four bits: 0 to 15, or the odd numbers up to 31."""

    NONE = 0
    PLAIN = 12
    ODD = 13


class Rows(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("rows", c_int64),
        ("columns", c_int64),
        ("stride", c_int64),
        ("dtype", c_int64),
    )


class Factor(Structure):
    _fields_ = (("values", Rows), ("shift", c_int64))


class Compact(Structure):
    _fields_ = (
        ("index_bits", c_int64),
        ("indices", c_int64),
        ("plain_bits", c_int64),
        ("shift", c_int64),
        ("grid", c_void_p),
    )


class Packed(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("panel_bytes", c_int64),
        ("dtype", c_int64),
        ("group", c_int64),
        ("inputs", c_int64),
        ("scales", Factor * 2),
        ("offsets", Factor * 2),
        ("lift", c_double),
        ("sources", c_void_p),
        ("input_scales", c_void_p),
        ("unit", c_double),
        ("digits", c_uint8 * 64 * 2),
        ("compact", Compact),
    )


class Feedback(Structure):
    _fields_ = (
        ("rank", c_int64),
        ("directions", c_void_p),
        ("shifts", c_void_p),
        ("carries", c_void_p),
    )


class Norm(Structure):
    _fields_ = (("weight", Rows), ("eps", c_double), ("subtract_mean", c_int64))


class Section(Structure):
    _fields_ = (("out", Rows), ("first_panel", c_int64), ("epilogue", c_int64), ("bias", c_void_p))


class Multiplication(Structure):
    _fields_ = (
        ("x", Rows),
        ("norm", Norm),
        ("matrix", POINTER(Packed)),
        ("sections", POINTER(Section)),
        ("section_count", c_int64),
    )


class Expert(Structure):
    _fields_ = (("gate", Packed), ("up", Packed), ("down", Packed))


class Experts(Structure):
    _fields_ = (
        ("x", Rows),
        ("norm", Norm),
        ("router", Packed),
        ("experts", POINTER(Expert)),
        ("count", c_int64),
        ("active", c_int64),
        ("width", c_int64),
        ("sigmoid", c_int64),
        ("normalise", c_int64),
        ("scale", c_double),
        ("keep_residual", c_int64),
        ("shared", Rows),
    )


class Heads(Structure):
    _fields_ = (("values", Rows), ("norm", Norm))


class Preparation(Structure):
    _fields_ = (
        ("parts", POINTER(Heads)),
        ("part_count", c_int64),
        ("head_dim", c_int64),
        ("table", Rows),
        ("positions", c_void_p),
        ("axes", c_char_p),
    )


class Batch(Structure):
    _fields_ = (
        ("new_slots", c_void_p),
        ("slots", c_void_p),
        ("requests", c_void_p),
        ("request_count", c_int64),
        ("query_count", c_int64),
        ("new_slot_count", c_int64),
        ("lowest_slot", c_int64),
        ("highest_slot", c_int64),
        ("window", c_int64),
        ("both_ways", c_int64),
        ("rounding", c_int64),
    )


class Attention(Structure):
    _fields_ = (
        ("queries", Rows),
        ("out", Rows),
        ("new_keys", Rows),
        ("new_values", Rows),
        ("key_cache", Rows),
        ("value_cache", Rows),
        ("batch", POINTER(Batch)),
        ("head_dim", c_int64),
        ("scale", c_double),
        ("key_scale", c_double),
        ("value_scale", c_double),
    )


# Each function also takes the thread count, and returns a status.
_SIGNATURES = {
    "sc_pack": (POINTER(Rows), POINTER(Packed), POINTER(Feedback), c_int64, c_int64, c_int64),
    "sc_unpack": (POINTER(Packed), c_int64, c_void_p, POINTER(Rows)),
    "sc_run": (c_char_p, c_int64),
    "sc_sample": (POINTER(Rows), c_void_p, c_void_p),
}

_FAILURES = {
    1: (MemoryError, "The CPU kernels ran out of memory. Lower --chunked-prefill-size."),
    2: (IndexError, "A token, a KV slot or a position lies outside its table."),
    3: (ValueError, "A batch does not have as many queries and new keys as attention was given."),
    4: (FloatingPointError, "The weights or the probabilities are not finite."),
}


class Library:
    """The kernels of one instruction set."""

    def __init__(self, instruction_set: str, path: str) -> None:
        self.instruction_set = instruction_set
        self.handle = ctypes.CDLL(path)
        for name, arguments in _SIGNATURES.items():
            getattr(self.handle, name).argtypes = (*arguments, c_int)

    def call(self, name: str, *arguments: object) -> None:
        status = getattr(self.handle, name)(*arguments, torch.get_num_threads())
        if status:
            error, message = _FAILURES[status]
            raise error(message)


def size_class(tokens: int) -> int:
    """The key under which a bound call is kept. Drafts change a step's size all the time."""
    return min(tokens, _KEPT_SIZES + 1)


def rows_of(
    tensor: Tensor,
    rows: int | None = None,
    columns: int | None = None,
    dtypes: Mapping[torch.dtype, int] = DTYPES,
) -> Rows:
    """Describes a matrix for the kernels, after checking it and any sizes given."""
    shape = tensor.shape
    strides = tensor.stride()
    dtype = dtypes.get(tensor.dtype)
    if len(shape) != 2 or (strides[1] != 1 and shape[1] > 1) or dtype is None or not tensor.is_cpu:
        raise ValueError(
            "The kernels need a floating-point CPU matrix with contiguous rows, not "
            f"{tensor.dtype} {tuple(shape)} with strides {strides} on {tensor.device}."
        )
    if rows not in (None, shape[0]) or columns not in (None, shape[1]):
        raise ValueError(f"Expected a matrix of {rows} x {columns}, not {tuple(shape)}.")
    return Rows(tensor.data_ptr(), shape[0], shape[1], strides[0], dtype)


def address_of_indices(indices: Tensor, count: int) -> int:
    if indices.dtype != torch.int64 or not indices.is_contiguous() or indices.numel() != count:
        raise ValueError(
            f"Expected {count} contiguous int64 indices, not {indices.numel()} of {indices.dtype}."
        )
    return indices.data_ptr()
