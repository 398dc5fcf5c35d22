"""Loads a model as a CPU's scheduler does, and describes the entry that it leaves in the cache."""

import hashlib
import os
import socket
from pathlib import Path

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from support.host.resolving import in_fresh_process, resolved_arguments


def digest_of(snapshot, with_values=True):
    digest = hashlib.sha256()
    leaves = {keystr(path): leaf for path, leaf in tree_flatten_with_path(snapshot)[0]}
    for name, leaf in sorted(leaves.items()):
        is_tensor = isinstance(leaf, torch.Tensor)
        digest.update(repr((name, (leaf.dtype, leaf.shape) if is_tensor else leaf)).encode())
        if is_tensor and with_values:
            digest.update(leaf.contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:12]


def pack(path, cache, *flags):
    """The entry's name and its snapshot. The folder `cache` must hold no other."""
    in_fresh_process(_load, str(path), str(cache), flags)
    (entry,) = Path(cache).iterdir()
    return entry.name, torch.load(entry / "weights.pt")


def _load(path, cache, flags):
    from sglang.srt.plugins import load_plugins

    os.environ["SGLANG_COHERE_PACKED_CACHE"] = cache
    load_plugins()
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed.bootstrap import init_layer_runtime, init_parallel_runtime
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.runtime_context import SpawnRanks, publish

    arguments = resolved_arguments(path, flags)
    config = model_config_of(arguments)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
    init_layer_runtime(model_config=config)
    loader = DefaultModelLoader(LoadConfig())
    loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))
