"""ik_llama.cpp's formats, made by its own quantiser with an importance matrix.

Their values are read back and run in transformers. That leaves out the error of rounding the
inputs, which ours include, so it favours the peer.
"""

import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from harness.peers.ik_llama import IkBuild
from sglang_cohere.evals.checkpoint import interleave_rotary_pairs
from sglang_cohere.evals.reference import Reference


def write_importance(reference: Reference, passage: Sequence[int], file: Path) -> None:
    """The mean square of each matrix's inputs, as `llama-imatrix` writes it."""
    entries = []

    def note(name: str, x: Tensor) -> None:
        squares = x[0].square().mean(0).numpy()
        header = struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(squares))
        entries.append(header + squares.tobytes())

    names = _gguf_names(reference.model)
    hooks = [
        module.register_forward_pre_hook(
            lambda _, x, name=name: note(names[f"{name}.weight"], x[0])
        )
        for name, module in reference.model.named_modules()
        if isinstance(module, nn.Linear) and f"{name}.weight" in names
    ]
    reference.logits(passage, range(len(passage)))
    for hook in hooks:
        hook.remove()
    file.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries))


def put_in_format(
    reference: Reference, build: IkBuild, source: Path, kind: str, importance: Path
) -> float:
    """Replaces the reference's weights by those of `source` in this format. Returns its bits."""
    model = reference.model
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        rounded, values = (Path(folder) / name for name in ("rounded.gguf", "values.gguf"))
        build.convert(source, rounded, kind, "--imatrix", importance)
        build.convert(rounded, values, "F16", "--allow-requantize")
        stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(values).tensors}
        for name, gguf_name in _gguf_names(model).items():
            parameter = model.get_parameter(name)
            rows = torch.arange(len(parameter))
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                rows = interleave_rotary_pairs(rows, model.config.head_dim)
            parameter.data[rows] = torch.tensor(stored[gguf_name], dtype=parameter.dtype)
        return 8 * rounded.stat().st_size / model.num_parameters()


def _gguf_names(model: Any) -> dict[str, str]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {
        name: str(names.get_name(name, try_suffixes=[".weight"]))
        for name, _ in model.named_parameters()
    }
