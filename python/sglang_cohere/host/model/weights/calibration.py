"""Runs a passage through a model while it loads, so that rounding knows the usual inputs."""

import logging
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

import torch
from sglang.srt.runtime_context import get_model, get_serving
from torch import Tensor, nn

from sglang_cohere.cpu.matrices.checkpoint_matrix import Weights
from sglang_cohere.cpu.matrices.quantiser import QuantisingMatrix
from sglang_cohere.host.launch.tokenizer import served_tokenizer
from sglang_cohere.host.model.runtime import Runtime
from sglang_cohere.host.model.stages import receive_from_previous_stage, send_to_next_stage
from sglang_cohere.spec import ModelSpec
from sglang_cohere.weights.config_file import checkpoint_file
from sglang_cohere.weights.names import EMBEDDING, checkpoint_shapes

logger = logging.getLogger(__name__)

# Calibration adds the time of one prompt of this many tokens to the first start.
_MAX_TOKENS = 2560


def calibrating(
    tensors: Iterable[tuple[str, Weights]],
    body: Any,
    head: Any,
    runtime: Runtime,
    passage: list[int],
) -> Iterator[tuple[str, Weights]]:
    """Passes the tensors on, and rounds each layer once it and those before it have arrived.

    Until then a layer's tensors are only mapped from their files. A later stage of a pipeline
    waits for the passage to come out of the stage before it.
    """
    stage = runtime.stage
    missing = set(filter(runtime.holds, checkpoint_shapes(stage.spec)))
    x = None
    waiting = list(stage.layers)

    def advance(x: Tensor) -> Tensor:
        while waiting and not any(
            name.startswith(f"model.layers.{waiting[0]}.") for name in missing
        ):
            x = body.layers[waiting.pop(0)].calibrate(x)
        return x

    for name, tensor in tensors:
        yield name, tensor
        missing.discard(name)
        if name == EMBEDDING and stage.is_first:
            x = _rows(tensor, torch.tensor(passage))
        if x is not None:
            x = advance(x)
    if missing:
        return  # `fill_parameters` names the missing tensors.
    x = advance(receive_from_previous_stage() if x is None else x)
    if stage.is_last:
        head.matrix.balance(body.norm(x))
    else:
        send_to_next_stage(x.clone())


def skip_calibration(model: nn.Module) -> None:
    """Gives up calibration in a model that has no checkpoint. Updates are rounded as they come."""
    matrices = [m for m in model.modules() if isinstance(m, QuantisingMatrix) and m.is_waiting]
    if matrices:
        logger.warning(
            "sglang-cohere: this load format gives the rounding no weights to calibrate on, so "
            "later updates are rounded less accurately. Start from a checkpoint, or use int8."
        )
    for matrix in matrices:
        matrix.balance(torch.ones(1, matrix.inputs))


def _rows(table: Weights, token_ids: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return table[token_ids].float()
    return torch.cat([table[row : row + 1].dequantise() for row in token_ids.tolist()])


def passage_text() -> str:
    return resources.files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")


def passage_ids(spec: ModelSpec) -> list[int]:
    text = passage_text()
    tokenizer = _tokenizer()
    if tokenizer is None:
        logger.warning(
            "sglang-cohere: with no tokenizer, rounding is calibrated on arbitrary tokens, and is "
            "less accurate. Name one with --tokenizer-path."
        )
    ids = tokenizer.encode(text) if tokenizer else list(text.encode())
    return [token % spec.vocab_size for token in ids[: min(_MAX_TOKENS, spec.context_length)]]


def _tokenizer() -> Any:
    """None if the server runs without one, and the checkpoint has none."""
    flags = get_serving()
    model = get_model()
    if flags.skip_tokenizer_init and not checkpoint_file(
        flags.tokenizer_path, "tokenizer.json", model.revision
    ):
        return None
    return served_tokenizer(flags, model)
