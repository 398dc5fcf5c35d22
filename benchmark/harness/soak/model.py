"""A small vision model with adapters, and transformers' version of each."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sglang_cohere.evals.random_adapter import write_and_merge_adapter
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.random_vision import IMAGE_TOKEN_ID, vision_config, write_vision_model
from sglang_cohere.evals.reference import Reference

WINDOW = 48
CONTEXT = 4096
ADAPTERS = ("first", "second", "third")
_TEXT = {**SMALL, "sliding_window": WINDOW, "max_position_embeddings": CONTEXT}
_TOWER = {"hidden_size": 40, "intermediate_size": 70, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4, "image_size": 30, "patch_size": 5}


class SoakModel:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoProcessor

        config = vision_config("cohere2_vision", _TEXT, _TOWER, 92)
        self.path = write_vision_model(folder / "model", config)
        self.processor = AutoProcessor.from_pretrained(self.path)
        self._lock = threading.Lock()
        self.references = {name: Reference(self.path) for name in (None, *ADAPTERS)}
        for seed, name in enumerate(ADAPTERS):
            write_and_merge_adapter(self.path / name, self.references[name].model, seed)

    def largest_error(
        self, text: str, images: Sequence[Image.Image], adapter: str | None, reply: Any
    ) -> float:
        """The largest error among the logprobs of a reply's tokens."""
        with self._lock:
            inputs = self.processor(images=images or None, text=text, return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            rows = reply["output_token_logprobs"]
            written = [token for _, token, _ in rows]
            # A random model may write the image token, which transformers would take for a patch.
            written = written[: [*written, IMAGE_TOKEN_ID].index(IMAGE_TOKEN_ID) + 1]
            reference = self.references[adapter]
            tiles = inputs.get("pixel_values")
            expected = reference.logprobs((prompt + written)[:-1], tiles)[len(prompt) - 1 :]
        found = torch.tensor([logprob for logprob, _, _ in rows[: len(written)]])
        # The second term shows a token that was not the likeliest.
        errors = (found - expected[range(len(written)), written], found - expected.amax(1))
        return float(torch.stack(errors).abs().max())
