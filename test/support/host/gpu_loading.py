"""Builds and fills the model as on a GPU, with SGLang's own quantisation methods.

It stops before `process_weights_after_loading`, where their CUDA kernels begin.
"""

import contextlib
import socket
from unittest import mock

import torch

from support.host.resolving import in_fresh_process, resolved_arguments

_HOPPER = (9, 0)


def load_as_on_a_gpu(path, *flags):
    """The load format, each linear layer's method, and every parameter's values as bytes."""
    result = in_fresh_process(_load, str(path), flags)
    for name, (data, dtype, shape) in result["parameters"].items():
        result["parameters"][name] = torch.from_numpy(data).view(dtype).view(shape)
    return result


@contextlib.contextmanager
def _pretending_cuda():
    methods = "sglang.srt.layers.quantization"
    with (
        mock.patch("sglang_cohere.host.launch.quantization.on_our_cpu", return_value=False),
        mock.patch("torch.cuda.get_device_capability", return_value=_HOPPER),
        mock.patch(f"{methods}.marlin_utils.get_device_capability", return_value=_HOPPER),
        mock.patch(f"{methods}.marlin_utils._is_cuda", True),
        mock.patch(f"{methods}.awq.awq._is_cuda", True),
    ):
        yield


def _load(path, flags):
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed.bootstrap import init_layer_runtime, init_parallel_runtime
    from sglang.srt.model_loader import loader
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish

    load_plugins()
    with _pretending_cuda(), socket.create_server(("127.0.0.1", 0)) as spare:
        arguments = resolved_arguments(path, ["--attention-backend", "torch_native", *flags])
        config = model_config_of(arguments)
        load_format = resolving_view(arguments).load_format
        if load_format != "auto":
            return {"load_format": load_format, "parameters": {}}
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        port = spare.getsockname()[1]
        spare.close()
        init_parallel_runtime(server_args=arguments, device="cpu", dist_port=port)
        init_layer_runtime(model_config=config)
        torch.set_default_dtype(config.dtype)
        quant_config = loader._get_quantization_config(config, LoadConfig())
        model = loader._initialize_model(config, LoadConfig(), quant_config)
        model.load_weights(loader.DefaultModelLoader(LoadConfig())._get_all_weights(config, model))
    return {
        "load_format": load_format,
        "methods": {
            name: type(module.quant_method).__name__
            for name, module in model.named_modules()
            if name.endswith(("_proj", "embed_tokens"))
        },
        "parameters": {name: _portable(parameter) for name, parameter in model.named_parameters()},
    }


def _portable(parameter):
    # SGLang's GGUF method keeps a merged layer's parts in a list until they are processed.
    if hasattr(parameter, "shard_id") and (parts := parameter.data_container):
        tensor = torch.cat(
            [parts[parameter.shard_id_map[i]].flatten() for i in _in_order(parameter)]
        )
    else:
        tensor = parameter.data
    return tensor.flatten().contiguous().view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def _in_order(parameter):
    return [part for part in ("q", "k", "v", 0, 1) if part in parameter.shard_id]
