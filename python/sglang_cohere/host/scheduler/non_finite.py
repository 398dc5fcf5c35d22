"""Ends a request whose logits are not finite, and lets the rest of its batch go on.

Every forward pass makes its logits fit to sample, and notes which rows were not. That note goes
with the result, and the scheduler reads it before it takes any token.

A chunk may be in the prefix cache by then. That is safe, since attention keeps a NaN from the
tokens before it: see `gpu.reference.confine`.
"""

import math
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.req_types import FINISH_ABORT
from torch import Tensor

from sglang_cohere.host.scheduler.messages import explain_not_finite

# As good as minus infinity beside a real logit, but a row of nothing else can still be sampled.
_LOWEST_LOGIT = -1e4
_RELAYED = "sglang_cohere_peaks"


class Peaks:
    """The largest logit of each row. Rows that verify drafts also have a position and a token."""

    def __init__(self, table: Tensor) -> None:
        """`table` is [1 or 3, row]. A GPU is not waited for until `broken` is asked."""
        self.table = table
        self._on_host = table.to("cpu", non_blocking=True)
        self._copied = torch.get_device_module(table.device).Event()
        self._copied.record()

    def broken(self, requests: list[Any], result: Any) -> list[int]:
        """The requests that would take a token from a row that is not finite."""
        self._copied.synchronize()
        peaks, *drafts = self._on_host.tolist()
        rows = [row for row, peak in enumerate(peaks) if not math.isfinite(peak)]
        if not rows or not drafts:
            return rows
        positions, tokens = drafts
        width = len(peaks) // len(requests)
        written = result.next_token_ids.view(len(requests), -1).tolist()
        lengths = result.accept_lens.tolist()

        def is_used(row: int) -> bool:
            index = row // width
            depth = int(positions[row] - positions[index * width])
            request = requests[index]
            wanted = request.sampling_params.max_new_tokens - len(request.output_ids)
            is_on_path = not depth or written[index][depth - 1 : depth] == [tokens[row]]
            return is_on_path and depth < min(lengths[index], wanted)

        return [row // width for row in rows if is_used(row)]


def note_peaks(result: Any, runner: Any, forward_batch: Any, *_: Any, **__: Any) -> None:
    """Makes every row fit for a sampler, and keeps what it was.

    Why: a sampler stops the server at a NaN, or draws a token that means nothing.
    Remove when: SGLang aborts the requests of such rows.
    """
    output = result.logits_output
    # A draft's guesses are only verified, and its passes may lie inside a graph.
    if runner.is_draft_worker or (logits := getattr(output, "next_token_logits", None)) is None:
        return
    table = logits.amax(-1)[None]
    if _is_known_finite(table):
        return
    logits.nan_to_num_(nan=0, posinf=0, neginf=_LOWEST_LOGIT)
    if forward_batch.forward_mode.is_target_verify():
        drafts = torch.stack([forward_batch.positions, forward_batch.input_ids])
        table = torch.cat([table.float(), drafts[:, : len(logits)]])
    output.peaks = Peaks(table)


def end_broken_requests(_processor: Any, batch: Any, result: Any) -> None:
    """Runs wherever the scheduler is about to read a step's tokens.

    Why: see `note_peaks`.
    Remove when: `note_peaks` goes.
    """
    if peaks := peaks_of(result.logits_output):
        for index in peaks.broken(batch.reqs, result):
            # Nothing is drawn after a prompt's earlier chunks.
            if (request := batch.reqs[index]) is not batch.chunked_req:
                message = explain_not_finite(batch.model_config.dtype)
                request.request_finish(FINISH_ABORT(message, HTTPStatus.BAD_REQUEST))
                # torch_native masks a key by adding to its score, which leaves a NaN.
                request.skip_radix_cache_insert = True


def send_peaks(tensors: dict[str, Any], _scheduler: Any, result: Any, *_: Any) -> None:
    """Adds the peaks to what the last pipeline stage tells the others.

    Why: only it has logits, and all stages must end the same requests.
    Remove when: `note_peaks` goes.
    """
    if peaks := peaks_of(result.logits_output):
        tensors[_RELAYED] = peaks.table


def receive_peaks(result: Any, _scheduler: Any, _batch: Any, _step: Any, pp_outputs: Any) -> None:
    """Puts them back on the result that each stage builds.

    Why: see `send_peaks`.
    Remove when: `note_peaks` goes.
    """
    if (table := pp_outputs.tensors.get(_RELAYED)) is not None:
        result.logits_output = result.logits_output or LogitsProcessorOutput(next_token_logits=None)
        result.logits_output.peaks = Peaks(table)


def _is_known_finite(table: Tensor) -> bool:
    """A GPU would have to be waited for."""
    return table.is_cpu and math.isfinite(table.sum())


def peaks_of(output: Any) -> Peaks | None:
    return getattr(output, "peaks", None)
