"""Resolves launch flags as the launcher does, in a process that hooks cannot outlive."""

import argparse
import multiprocessing
import os
import pickle
import pkgutil
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from sglang_cohere.host.launch.plan import plan_of

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sglang.launch_server", "sglang.srt.entrypoints.engine"])


def in_fresh_process(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, mp_context=_CONTEXT) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def resolve(path, *flags, plugin=True, removed=None, env=None):
    """`removed` is a function that this SGLang is made to lack while plugins load."""
    return in_fresh_process(_resolve, str(path), list(map(str, flags)), plugin, removed, env or {})


def tokenize(path, text, plugin):
    return in_fresh_process(_tokenize, str(path), text, plugin)


def resolved_arguments(path, flags):
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    server_args = ServerArgs.from_cli_args(parser.parse_args(["--model-path", path, *flags]))
    server_args.resolve_once()
    return server_args


def _load_plugins(plugin):
    from sglang.srt.plugins import load_plugins

    if not plugin:
        os.environ["SGLANG_PLUGINS"] = "unused"
    load_plugins()


def _resolve(path, flags, plugin, removed, env):
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

    os.environ.update(env)
    if removed:
        owner = pkgutil.resolve_name(removed.rpartition(".")[0])
        name = removed.rpartition(".")[2]
        # A class may have the function from a mixin.
        owner = next(one for one in getattr(owner, "__mro__", [owner]) if name in vars(one))
        function = vars(owner)[name]
        delattr(owner, name)
    _load_plugins(plugin)
    if removed:
        setattr(owner, name, function)

    server_args = resolved_arguments(path, flags)
    config = model_config_of(server_args)
    resolved = resolving_view(server_args)
    plan = plan_of(config)
    return {
        "config": config.hf_config.to_dict(),
        "rounding": plan and plan.rounding,
        "stored_quantization": plan and plan.stored_quantization,
        "algorithm": resolved.speculative_algorithm,
        "context": config.context_len,
        "sliding_layers": config.swa_attention_layer_ids if config.is_hybrid_swa else None,
        "backend": resolved.attention_backend,
        "device": resolved.device,
        "shares_kv": resolved.enable_unified_memory,
        "environment": dict(os.environ),
    }


def _tokenize(path, text, plugin):
    _load_plugins(plugin)
    from sglang.srt.managers.detokenizer_manager import get_tokenizer

    return get_tokenizer(path).encode(text)


def freed_bytes_after_tokenizer(path, plugin):
    """What the allocator still holds of the memory that loading has freed."""
    _load_plugins(plugin)
    import psutil
    from sglang.srt.managers.detokenizer_manager import get_tokenizer

    from sglang_cohere.cpu.memory import release_freed_memory

    _held = get_tokenizer(path)
    before = psutil.Process().memory_info().rss
    release_freed_memory()
    return before - psutil.Process().memory_info().rss


def sglangs_fraction(path, gibibytes, flags):
    """What SGLang itself resolves for a GPU of this size."""
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.model_override_base import resolving_view

    from sglang_cohere.host.cpu import launching

    memory_hook.get_device_memory_capacity = lambda *_: gibibytes * 1024
    launching._MEM_FRACTION = None
    return resolving_view(resolved_arguments(path, flags)).mem_fraction_static


def backend_on_amd(path, flags):
    """SGLang's own choice, where the platform's default is that of AMD's GPUs."""
    from sglang_cohere.host.cpu import launching, platform

    launching.CPU_BACKEND = None
    platform.CpuPlatform.get_default_attention_backend = lambda _: "aiter"
    with mock.patch("sglang.srt.arg_groups.platform_hook.declare_resolution"):
        return _resolve(path, flags, True, None, {})["backend"]


def _class_module(server_args):
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.model_loader import utils

    return utils.get_model_architecture(model_config_of(server_args))[0].__module__


def resolve_and_pickle(path):
    server_args = resolved_arguments(path, ["--quantization", "int8"])
    return _class_module(server_args), pickle.dumps(server_args)


def receive(pickled):
    return _class_module(pickle.loads(pickled))


def hub_requests(model, folder, plugin):
    """What a start asks of a Hub that cannot be reached. `folder` is also the Hub's cache."""
    import httpx
    from huggingface_hub import constants

    asked = []

    def send(_client, request, **_):
        asked.append(request.url.path)
        raise httpx.ConnectError("unreachable")

    os.chdir(folder)
    constants.HF_HUB_CACHE = folder
    constants.HF_HUB_OFFLINE = False
    httpx.Client.send = send
    time.sleep = lambda _: None
    _load_plugins(plugin)
    resolved_arguments(model, [])
    return asked


def route_paths():
    """Every route of a server with our chat, those that its schema leaves out included."""
    from fastapi.routing import iter_route_contexts
    from sglang.srt.entrypoints.http_server import app

    from sglang_cohere.host.chat.routes import add_routes

    add_routes(app, is_generation=True)
    return {route.path for route in iter_route_contexts(app.routes)}


def prompt_cache_on_a_gpu(path, folder, flags):
    """The flags and the variables that SGLang's own storage gets."""
    from sglang.srt.arg_groups.model_override_base import resolving_view

    from sglang_cohere.host.launch import prompt_cache

    os.environ["SGLANG_COHERE_PROMPT_CACHE"] = folder
    prompt_cache.on_our_cpu = lambda: False
    _load_plugins(True)
    resolved = resolving_view(resolved_arguments(path, ["--attention-backend", "triton", *flags]))
    names = ("enable_hierarchical_cache", "hicache_storage_backend", "enable_unified_memory")
    variables = [
        os.environ[f"SGLANG_HICACHE_FILE_BACKEND_{n}"] for n in ("STORAGE_DIR", "MAX_SIZE")
    ]
    return [getattr(resolved, name) for name in names], *variables
