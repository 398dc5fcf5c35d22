"""The servers that tests share. Each starts on first use and lasts for the session."""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from sglang_cohere.evals import server as server_module
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.spec import GLOBAL, SLIDING
from support.checkpoints.exported import make_adapters
from support.emulated_gpu import emulating
from support.models import COMMAND_A_PLUS, SEVEN_LAYERS, without, write_model
from support.warm_launcher import COLD, WarmLauncher

CHUNK = 16
FIXED_POOLS = {"SGLANG_COHERE_SHARED_KV": "0"}


@dataclass
class Served:
    server: Server
    path: Path
    dtype: str
    overrides: dict

    @functools.cached_property
    def reference(self):
        return self.reference_with()

    @functools.cached_property
    def processor(self):
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.path)

    def reference_with(self, **changes):
        return Reference(self.path, **{**self.overrides, **changes})


@pytest.fixture(scope="session", autouse=True)
def _warm_starts():
    environments = [os.environ, {**os.environ, **emulating()}]
    launcher = WarmLauncher(server_module.process_group, environments)
    with contextlib.closing(launcher), pytest.MonkeyPatch.context() as patch:
        patch.setattr(server_module, "process_group", launcher.process_group)
        yield


@contextlib.contextmanager
def serving(path, dtype, *flags, env=None, **overrides):
    """`overrides` tell the reference what transformers would not read from the file."""
    with serve(path, "--dtype", dtype, *flags, is_admin=True, env=env) as server:
        yield Served(server, path, dtype, overrides)


@pytest.fixture(scope="session")
def tight(tmp_path_factory):
    """float32, small chunks, mixed batches, a tiny KV pool, and an old-style config."""
    config = {
        **without(SMALL, "sliding_window_pattern"),
        "layer_switch": 3,
        "max_position_embeddings": 64,
        "model_max_length": 256,
    }
    path = write_model(tmp_path_factory.mktemp("tight"), config)
    flags = ["--chunked-prefill-size", CHUNK, "--enable-mixed-chunk", "--max-running-requests", 4]
    flags += ["--max-total-tokens", 512]
    kinds = [SLIDING, SLIDING, GLOBAL, SLIDING]
    env = {"SGLANG_SWA_EVICTION_INTERVAL": "4"}
    with serving(path, "float32", *flags, env=env, layer_types=kinds) as served:
        yield served


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A bfloat16 checkpoint under the README's command, with no other flag, started cold."""
    path = write_model(tmp_path_factory.mktemp("plain"), SMALL)
    (path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with serve(path, "--trust-remote-code", env=COLD) as server:
        yield Served(server, path, "bfloat16", {})


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A vision model with experts in float32, whose prefill chunks cut through tiles."""
    path = write_model(tmp_path_factory.mktemp("seeing"), COMMAND_A_PLUS)
    with serving(
        path, "float32", "--chunked-prefill-size", CHUNK, "--enable-mixed-chunk"
    ) as served:
        yield served


def lora_flags(base):
    paths = [f"{name}={base / name}" for name in ("everything", "halves", "head")]
    return ["--lora-paths", *paths, "--max-loras-per-batch", 4]


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    """float32 in two pipeline stages, with adapters, and no prefix cache for `input_embeds`."""
    path = make_adapters(write_model(tmp_path_factory.mktemp("staged"), SEVEN_LAYERS))
    flags = ["--pp-size", 2, "--disable-radix-cache", "--chunked-prefill-size", 64]
    # The head then takes a batch's rows in several passes.
    env = {"SGLANG_LOGPROB_CHUNK_SIZE": "24"}
    with serving(path, "float32", *flags, *lora_flags(path), env=env) as served:
        yield served
