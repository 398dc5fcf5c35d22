"""Small random models of each kind through the stock launcher, against transformers."""

import random
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_cohere.evals.gpu_check import device
from sglang_cohere.evals.gpu_check.mirror_head import write_mirror_head
from sglang_cohere.evals.gpu_check.steps import Outcome
from sglang_cohere.evals.random_adapter import write_and_merge_adapter
from sglang_cohere.evals.random_model import NORTH_TENTH, SMALL, write_random_model
from sglang_cohere.evals.random_vision import vision_config, write_vision_model
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.reference_config import window_of
from sglang_cohere.evals.server import Server, serve
from sglang_cohere.evals.verify.image_probes import take_image_probes
from sglang_cohere.evals.verify.logprobs import compare
from sglang_cohere.evals.verify.probes import take_crowded_probes, take_probes
from sglang_cohere.evals.verify.report import Check
from sglang_cohere.evals.verify.target import Target

_WINDOW = 12
# Every attention backend and FP8's kernels take these sizes.
SIZES: Mapping[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 256,
}
DENSE: Mapping[str, Any] = {
    **SMALL,
    **SIZES,
    "sliding_window": _WINDOW,
    "sliding_window_pattern": 2,
}
# North's rules, and a shared expert as in Command A+. Its first layer is dense and global.
MOE: Mapping[str, Any] = {
    **NORTH_TENTH,
    **SIZES,
    "num_hidden_layers": 3,
    "prefix_dense_intermediate_size": 512,
    "num_experts": 8,
    # Rounding now and then swaps a token's last choice. As the seventh, that matters little.
    "num_experts_per_tok": 7,
    "num_shared_experts": 1,
    "sliding_window": _WINDOW,
}
_QK_NORM = {
    **{key: value for key, value in DENSE.items() if not key.startswith("sliding")},
    "architectures": ["CohereForCausalLM"],
    "model_type": "cohere",
    "use_qk_norm": True,
}
_TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}

# Chunks that mix with decode, a pool that soon wraps, and few graphs so that the start is quick.
_FLAGS = ["--skip-server-warmup", "--chunked-prefill-size", 64, "--max-total-tokens", 512]
_FLAGS += ["--max-running-requests", 4, "--decode-log-interval", 1]
_ENV = {"SGLANG_SWA_EVICTION_INTERVAL": "4"}
_MIXED = "--enable-mixed-chunk"
# Tokens a step. Wrong drafts give 1, and the best possible are 3 or more.
_MIN_ACCEPTED = 2


def dense(folder: Path, flags: list[str]) -> Outcome:
    return _check(write_random_model(folder / "model", DENSE), [_MIXED, *flags])


def qk_norm(folder: Path, flags: list[str]) -> Outcome:
    return _check(write_random_model(folder / "model", _QK_NORM), [_MIXED, *flags])


def moe(folder: Path, flags: list[str]) -> Outcome:
    return _check(write_random_model(folder / "model", MOE), [_MIXED, *flags])


def vision(folder: Path, flags: list[str]) -> Outcome:
    config = vision_config("cohere2_vision", DENSE, _TOWER, 256)
    return _check(write_vision_model(folder / "model", config), [_MIXED, *flags])


def lora(folder: Path, flags: list[str]) -> Outcome:
    model = write_random_model(folder / "model", DENSE)
    merged = Reference(model)
    write_and_merge_adapter(folder / "adapter", merged.model, seed=0, rank=16)
    adapter = ["--lora-paths", f"adapter={folder / 'adapter'}"]
    return _check(model, [*adapter, _MIXED, *flags], merged, lora_path="adapter")


def fp8(folder: Path, flags: list[str]) -> Outcome:
    model = write_random_model(folder / "model", DENSE)
    # SGLang's FP8 takes only 16-bit activations, and Triton's interpreter only these.
    dtype = ["--dtype", "float16"] if device.is_rehearsal() else []
    return _check(model, ["--quantization", "fp8", _MIXED, *flags, *dtype])


def ngram(folder: Path, flags: list[str]) -> Outcome:
    drafts = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "7"]
    return _check(write_random_model(folder / "model", DENSE), [*drafts, *flags])


def eagle(folder: Path, flags: list[str]) -> Outcome:
    model = write_random_model(folder / "model", DENSE)
    head = write_mirror_head(folder / "head", model)
    drafts = ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", str(head)]
    drafts += ["--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"]
    return _check(model, [*drafts, "--speculative-eagle-topk", "1", *flags])


def _check(
    model: Path, flags: Sequence[str], reference: Reference | None = None, **fields: Any
) -> Outcome:
    reference = reference or Reference(model)
    config = reference.model.config
    # The reference's own window is one wider than the file's.
    window = window_of(config) and _WINDOW
    with serve(model, *_FLAGS, *flags, env=_ENV, start_seconds=None) as server:
        target = Target(server, **fields)
        checks = [_drafts_are_accepted(target)] if target.settings["speculative_algorithm"] else []
        probes = take_probes(target, _WINDOW, 1 if device.is_rehearsal() else 4)
        probes += take_crowded_probes(target, _WINDOW)
        if config.get_text_config() is not config:
            probes += take_image_probes(target, str(model))
        checks += _what_served(server)
    precision = "float32" if target.settings["dtype"] == "float32" else "16 bits"
    precision = "quantised" if target.settings["quantization"] else precision
    checks += compare(probes, reference, window, precision)
    return Outcome(checks, {"attention backend": target.settings["attention_backend"]})


def _drafts_are_accepted(target: Target) -> Check:
    """NGRAM learns these replies, so the probes that repeat them are verified as drafts."""
    take_probes(target, _WINDOW, 1)
    generator = random.Random(2)
    prompts = [target.filler(4 * _WINDOW, generator, first=False) for _ in range(4)]
    for _ in range(2):
        replies = [target.client.generate(prompt, _WINDOW)["meta_info"] for prompt in prompts]
    length = statistics.mean(reply["spec_accept_length"] for reply in replies)
    detail = f"{length:.1f} tokens a step, at least {_MIN_ACCEPTED}"
    return Check.that("drafts", length >= _MIN_ACCEPTED, detail)


def _what_served(server: Server) -> list[Check]:
    lines = server.log.splitlines()
    complaints = [line for line in lines if "failed its check" in line]
    kernels = Check.that(
        "our class and kernels", "our Triton kernels" in server.log, *complaints[:1]
    )
    replayed = any("Decode batch" in line and " graph: True" in line for line in lines)
    return [kernels, Check.that("CUDA graphs", replayed, "" if replayed else "none was replayed")]
