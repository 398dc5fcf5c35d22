"""Starts or finds the server, and runs the checks on it."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sglang_cohere.cpu.container import free_memory
from sglang_cohere.evals.client import Client, RequestError
from sglang_cohere.evals.reference import Reference
from sglang_cohere.evals.reference_config import reference_config, window_of
from sglang_cohere.evals.server import StartError, serve
from sglang_cohere.evals.twin import source_of
from sglang_cohere.evals.verify.image_probes import take_image_probes
from sglang_cohere.evals.verify.logprobs import compare
from sglang_cohere.evals.verify.probes import Probe, take_probes
from sglang_cohere.evals.verify.report import Check, Report
from sglang_cohere.evals.verify.retrieval import judge, retrieve
from sglang_cohere.evals.verify.small_model import write_small_model
from sglang_cohere.evals.verify.smoke import smoke_checks
from sglang_cohere.evals.verify.target import Target
from sglang_cohere.spec import ConfigError
from sglang_cohere.weights.config_file import read_config
from sglang_cohere.weights.quantization import stored_quantization

# A short window has few positions at its edge, and is cheap to probe again.
_SHORT_WINDOW = 64
_SHORT_WINDOW_REPEATS = 4
_EXACT_CACHES = ("auto", "bf16", "bfloat16")


def verify(args: argparse.Namespace, launch_flags: Sequence[str]) -> Report:
    report = Report()
    probes = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with _server(args, launch_flags, Path(scratch)) as client:
                target = Target(client)
                report.server = target.describe()
                checkpoint = args.reference or _usual_reference(target.settings["model_path"])
                config = reference_config(checkpoint, target.overrides)
                probes = _ask(args, target, window_of(config), report)
                if probes and config.get_text_config() is not config:
                    probes += take_image_probes(target, checkpoint)
        except StartError as error:
            return Report(checks=[Check("start", "failed", str(error))])
        except RequestError as error:
            report.checks.append(Check("requests", "failed", str(error)))
        # A server of our own has stopped by now, so transformers can have its memory.
        if probes:
            report.checks += _compare(probes, checkpoint, config, target, args.reference_device)
    return report


def _server(
    args: argparse.Namespace, launch_flags: Sequence[str], scratch: Path
) -> contextlib.AbstractContextManager[Client]:
    if args.url:
        return contextlib.nullcontext(Client(args.url, args.api_key))
    _say(f"Starting {args.model_path or 'a small random model'}")
    flags = [*launch_flags, *(("--api-key", args.api_key) if args.api_key else ())]
    if not args.model_path:
        # The small model's pool would otherwise fill a GPU. A user's own flag comes later, and
        # wins.
        flags = ["--max-total-tokens", "8192", *flags]
    model = args.model_path or write_small_model(scratch / "model")
    return serve(model, *flags, start_seconds=None, api_key=args.api_key)


def _usual_reference(model: str) -> str:
    """transformers cannot run a lean twin, which computes what its source does."""
    source = source_of(model)
    return source if source and read_config(model).get("rms_norm_eps") else model


def _ask(
    args: argparse.Namespace, target: Target, window: int | None, report: Report
) -> list[Probe]:
    if "smoke" not in args.skip:
        _say("Trying the routes")
        report.checks += smoke_checks(target)
    if "retrieval" not in args.skip and not (args.url or args.model_path):
        report.checks.append(Check("retrieval", "skipped", "a random model cannot read"))
    elif "retrieval" not in args.skip:
        report.retrievals = retrieve(target, args.max_length)
        report.checks.append(judge(report.retrievals, window))
    if "logprobs" in args.skip:
        return []
    _say("Asking for logprobs")
    is_short = window and window < _SHORT_WINDOW
    return take_probes(target, window, _SHORT_WINDOW_REPEATS if is_short else 1)


def _compare(
    probes: list[Probe], checkpoint: str, config: Any, target: Target, device: str
) -> list[Check]:
    _say(f"Running transformers on {checkpoint}")
    try:
        dtype = _reference_dtype(config, device)
        reference = Reference(checkpoint, dtype, device, **target.overrides)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        cause = "transformers cannot run this here; use --reference, --reference-device or --skip"
        return [Check("logprobs", "failed", str(error), cause)]
    precision = _precision(target.settings, checkpoint, dtype)
    return compare(probes, reference, window_of(config), precision)


def _reference_dtype(config: Any, device: str) -> torch.dtype:
    from transformers import AutoModel

    with torch.device("meta"):
        weights = AutoModel.from_config(config).num_parameters()
    free = free_memory()
    if device != "cpu":
        free = torch.cuda.mem_get_info()[0] * (torch.cuda.device_count() if device == "auto" else 1)
    for dtype in (torch.float32, torch.bfloat16):
        if 1.2 * weights * dtype.itemsize < free:
            return dtype
    raise ValueError(f"the weights take {2 * weights / 1e9:.0f} GB, and {free / 1e9:.0f} are free")


def _precision(settings: dict[str, Any], checkpoint: str, reference: torch.dtype) -> str:
    try:
        config = read_config(served := settings["model_path"])
    except ConfigError:  # The server's path may be on another machine.
        config = read_config(served := checkpoint)
    is_rounded = settings.get("quantization") or settings["kv_cache_dtype"] not in _EXACT_CACHES
    if is_rounded or stored_quantization(config, served):
        return "quantised"
    is_exact = settings["dtype"] in ("float32", "float") and reference == torch.float32
    return "float32" if is_exact else "16 bits"


def _say(step: str) -> None:
    print(f"{step} ...", file=sys.stderr, flush=True)
