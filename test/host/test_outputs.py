from types import SimpleNamespace

import pytest
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode

from sglang_cohere.host.model.outputs import wanted_tails

PREFILL = {
    "forward_mode": ForwardMode.EXTEND,
    "capture_hidden_mode": CaptureHiddenMode.NULL,
    "token_indices_to_pool": None,
    "multi_item_delimiter_indices": None,
    "extend_seq_lens_cpu": [10, 6],
    "return_logprob": False,
}


@pytest.mark.parametrize(
    ("changes", "tails"),
    [
        ({}, [1, 1]),
        ({"capture_hidden_mode": CaptureHiddenMode.LAST}, [1, 1]),
        ({"return_logprob": True, "extend_logprob_start_lens_cpu": [7, 6]}, [3, 1]),
        ({"return_logprob": True, "extend_logprob_start_lens_cpu": [0, 0]}, None),
        ({"capture_hidden_mode": CaptureHiddenMode.FULL}, None),
        ({"token_indices_to_pool": [[2], [3]]}, None),
        ({"forward_mode": ForwardMode.DECODE}, None),
    ],
)
def test_last_layer_skips_only_what_nobody_reads(changes, tails):
    assert wanted_tails(SimpleNamespace(**{**PREFILL, **changes})) == tails
