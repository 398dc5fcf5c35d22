"""Cohere Compass's reference, in a process that has a newer transformers than SGLang's."""

import functools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from sglang_cohere.evals.random_vision import IMAGE_TOKEN_ID
from sglang_cohere.evals.reference import Reference

LIBRARY = Path(sys.prefix) / "newer-transformers"
IMAGE = "<|VISION_START|><|IMAGE_PAD|><|VISION_END|>"


@functools.cache
def _process():
    if not LIBRARY.is_dir():
        pytest.skip("the newer transformers is absent; scripts/test installs it")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_newer_library)


def _use_newer_library():
    assert "transformers" not in sys.modules
    sys.path.insert(0, str(LIBRARY))
    torch.set_num_threads(1)


class CompassReference:
    def __init__(self, path, **overrides):
        self._settings = (path, json.dumps(overrides))

    def logprobs(self, token_ids):
        return torch.from_numpy(_process().submit(_logprobs, self._settings, token_ids).result())

    def errors(self, text, images, reply, **options):
        """Those of a reply's top logprobs. The prompt's tokens are the newer processor's."""
        return torch.tensor(
            _process().submit(_errors, self._settings, text, images, reply, options).result()
        )

    def save_again(self, folder):
        _process().submit(_save, self._settings, folder).result()
        return folder


@functools.cache
def _loaded(path, overrides):
    from transformers import AutoProcessor

    return Reference(path, **json.loads(overrides)), AutoProcessor.from_pretrained(path)


def _logprobs(settings, token_ids):
    return _loaded(*settings)[0].logprobs(token_ids).numpy()


def _errors(settings, text, images, reply, options):
    reference, processor = _loaded(*settings)
    inputs = processor(images=images, text=text, return_tensors="pt", **options)
    prompt = inputs["input_ids"][0].tolist()
    assert reply["prompt_tokens"] == len(prompt)
    # A random model may write the image token, which transformers would take for a patch.
    written = [token for _, token, _ in reply["output_token_logprobs"]]
    tokens = prompt + written[: [*written, IMAGE_TOKEN_ID].index(IMAGE_TOKEN_ID) + 1]
    expected = reference.logprobs(tokens[:-1], inputs)[len(prompt) - 1 :]
    rows = zip(reply["output_top_logprobs"], expected, strict=False)
    return [abs(found - float(truth[token])) for row, truth in rows for found, token, _ in row]


def _save(settings, folder):
    reference, processor = _loaded(*settings)
    reference.model.save_pretrained(folder)
    processor.save_pretrained(folder)
