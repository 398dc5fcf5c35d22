"""Runs two branches of a layer at once, on two of a GPU's streams."""

from collections.abc import Callable

import torch
from sglang.srt.model_executor.runner import get_is_capture_mode
from sglang.srt.runtime_context import get_device, get_stream
from sglang.srt.utils import is_cuda
from torch import Tensor


class SideStream:
    def __init__(self, name: str, wanted: bool) -> None:
        """All layers share the stream of one name, since each stream has its own memory pool."""
        self._stream = get_stream(name) if wanted and is_cuda() else None

    def add(
        self, aside: Callable[[], Tensor], here: Callable[[], Tensor], overlap: bool = True
    ) -> Tensor:
        """Adds both results. They overlap only in a CUDA graph, where launching costs nothing."""
        if self._stream is None or not overlap or not get_is_capture_mode():
            return here() + aside()
        device = torch.get_device_module(get_device().device)
        main = device.current_stream()
        # Between these two waits no tensor of either branch is freed, so none needs recording.
        self._stream.wait_stream(main)
        with device.stream(self._stream):
            first = aside()
        second = here()
        main.wait_stream(self._stream)
        return second + first
