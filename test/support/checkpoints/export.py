"""Quantises a checkpoint with each format's own tool. `exported.py` runs this.

    export.py SOURCE FOLDER NAME... [--no-values]

FOLDER/NAME is the quantised checkpoint. FOLDER/NAME-values is a float32 checkpoint of the weights
that the same tool reads back from it.
"""

import argparse
import functools
import importlib
import json
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from sglang_cohere.evals.checkpoint import read_tensors, write_checkpoint

# One part of each merged matrix.
LEFT_OUT = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.up_proj"]


def load(source, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, **{"dtype": "auto", **options}).eval()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def run_sample(model, tokens=16):
    model(torch.randint(3, 300, (1, tokens)))


def save(source, folder, tensors, settings):
    config = json.loads((source / "config.json").read_text())
    # Several shards, so that some modules' tensors lie in two.
    shard_bytes = sum(tensor.nbytes for tensor in tensors.values()) // 5
    write_checkpoint(
        folder, {**config, "quantization_config": settings}, tensors.items(), shard_bytes
    )


def import_inner(name):
    """These packages' top levels import model classes that transformers has since dropped."""
    steps = name.split(".")
    root = next(Path(entry) for entry in sys.path if Path(entry, steps[0]).is_dir())
    for depth in range(1, len(steps)):
        package = types.ModuleType(".".join(steps[:depth]))
        package.__path__ = [str(root.joinpath(*steps[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def gptq(source, folder, bits, group, act_order=False, symmetric=False, v2=False):
    """AutoGPTQ's algorithm, packer and layer. Real exports also carry biases of zeros."""
    algorithm = import_inner("auto_gptq.quantization.gptq")
    layers = import_inner("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    model = load(source, dtype=torch.float32)
    tensors = dict(read_tensors(source))
    values = {}
    solvers = {name: algorithm.GPTQ(linear) for name, linear in projections(model).items()}
    for name, linear in projections(model).items():
        solvers[name].quantizer.configure(bits, perchannel=True, sym=symmetric)
        linear.register_forward_hook(lambda _, x, y, s=solvers[name]: s.add_batch(x[0], y))
    run_sample(model, tokens=256)
    for name, linear in projections(model).items():
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = solvers[name].fasterquant(group_size=group, actorder=act_order)
        layer = layers.QuantLinear(bits, group, linear.in_features, linear.out_features, True)
        layer.pack(linear.half(), scales, zeros, groups)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{leaf}": value.clone() for leaf, value in layer.state_dict().items()}
        if v2:  # GPTQModel's conversion between the two conventions.
            tensors[f"{name}.qzeros"] += {4: 0x11111111, 8: 0x01010101}[bits]
        layer.scales = layer.scales.float()
        layer.bias = None
        values[name] = layer(torch.eye(linear.in_features)).T
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    settings |= {"desc_act": act_order, "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    save(source, folder, tensors, settings)
    return values


def awq(source, folder, group=64):
    """AutoAWQ's packer and dequantiser, after plain rounding."""
    gemm = import_inner("awq.modules.linear.gemm")
    tensors = dict(read_tensors(source))
    values = {}
    for name, linear in projections(load(source, dtype=torch.float16)).items():
        if name in LEFT_OUT:
            continue
        groups = linear.weight.float().unflatten(1, (-1, group))
        low = groups.amin(2, True).clamp(max=0)
        high = groups.amax(2, True).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-5).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales + zeros).round().clamp(0, 15)
        linear.weight.data = ((codes - zeros) * scales).flatten(1)
        layer = gemm.WQLinear_GEMM.from_linear(
            linear, 4, group, scales=scales[..., 0].T.contiguous(), zeros=zeros[..., 0].T
        )
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{leaf}": value for leaf, value in layer.state_dict().items()}
        stored = (layer.qweight, layer.qzeros, layer.scales.float())
        values[name] = gemm.dequantize_gemm(*stored, 4, group).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    settings |= {"zero_point": True, "modules_to_not_convert": LEFT_OUT}
    save(source, folder, tensors, settings)
    return values


def compressed(source, folder, preset, ignore=(), kv_cache=False, act_order=False):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = load(source)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"]).model_copy(deep=True)
    if act_order:
        scheme.weights.actorder = "group"
    cache = quantization.QuantizationArgs(num_bits=8, type="float") if kv_cache else None
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head", *ignore], kv_cache_scheme=cache
    )
    quantization.apply_quantization_config(model, config)
    arguments = scheme.weights
    values = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("k_scale", "v_scale", "input_scale", "input_global_scale")):
            parameter.data.fill_(0.03 if name.endswith("k_scale") else 0.02)
    for name, linear in projections(model).items():
        if not hasattr(linear, "weight_scale"):
            continue
        weight = linear.weight.data
        extras = {}
        if act_order:
            order = torch.randperm(weight.shape[1])
            linear.weight_g_idx.data[order] = torch.arange(len(order)).int() // arguments.group_size
            weight = weight[:, order]
            extras["g_idx"] = linear.weight_g_idx
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = weight.float().view(rows, len(weight) // rows, columns, -1)
        if hasattr(linear, "weight_global_scale"):
            linear.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
            extras["global_scale"] = linear.weight_global_scale
        low = blocks.amin((1, 3))
        high = blocks.amax((1, 3))
        scale, zero = calculate_qparams(low, high, arguments, extras.get("global_scale"))
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data.copy_(zero.view_as(linear.weight_zero_point))
        zero = getattr(linear, "weight_zero_point", None)
        codes = quantization.quantize(linear.weight, linear.weight_scale, zero, arguments, **extras)
        values[name] = quantization.dequantize(
            codes.float(), linear.weight_scale.float(), zero, arguments, torch.float32, **extras
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


def block_fp8(source, folder):
    """transformers' own conversion, which it offers to run only on a GPU."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", "q_proj", "k_proj", "v_proj"])
    conversion = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    tensors = dict(read_tensors(source))
    values = {}
    for name in [name for name in tensors if "mlp" in name or "o_proj" in name]:
        tensors |= conversion.convert({name: [tensors[name]]})
        scales = tensors[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        values[name.removesuffix(".weight")] = tensors[name].float() * scales
    save(source, folder, tensors, config.to_dict())
    return values


def modelopt(source, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = mtq.quantize(load(source), getattr(mtq, recipe), run_sample)
    leftovers = {
        name: value.clone() for name, value in model.state_dict().items() if "_quantizer." in name
    }
    with mock.patch("torch.cuda.synchronize"):
        export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    values = {}
    for name in projections(model):
        weight = tensors[f"{name}.weight"]
        scale = tensors[f"{name}.weight_scale"]
        if recipe.startswith("NVFP4"):
            shape = torch.Size([len(weight), 2 * weight.shape[1]])
            values[name] = NVFP4QTensor(shape, torch.float32, weight).dequantize(
                scale=scale, double_scale=tensors[f"{name}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            rows, columns = (*scale.squeeze().shape, 1, 1)[:2]
            blocks = weight.float().view(rows, len(weight) // rows, columns, -1)
            values[name] = (blocks * scale.view(rows, 1, columns, 1)).view(weight.shape)
    # Some releases leave these in.
    save_file({**tensors, **leftovers}, folder / "with-leftovers", metadata={"format": "pt"})
    (folder / "with-leftovers").replace(folder / "model.safetensors")
    return values


def mlx(source, folder, bits, group=64, mode="affine"):
    import mlx.core as mx
    import numpy as np
    from mlx import nn
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    model, config = load_model(source)
    model, config = quantize_model(model, config, group, bits, mode)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    values = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.QuantizedLinear | nn.QuantizedEmbedding):
            factors = [module.scales]
            if mode == "affine":
                factors = [module.scales.astype(mx.float32), module.biases.astype(mx.float32)]
            settings = {"group_size": group, "bits": bits, "mode": mode, "dtype": mx.float32}
            weight = mx.dequantize(module.weight, *factors, **settings)
            values[name] = torch.from_numpy(np.array(weight))
    return values


def bitsandbytes(source, folder, **settings):
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    model = load(source, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    model.save_pretrained(folder)
    values = {}
    for name, linear in projections(model).items():
        weight = linear.weight
        if settings.get("load_in_8bit"):
            values[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            weight.quant_state.dtype = torch.float32
            values[name] = functional.dequantize_4bit(weight.data, weight.quant_state)
    return values


recipe = functools.partial
RECIPES = {
    "gptq-4": recipe(gptq, bits=4, group=128, symmetric=True),
    "gptq-4-act-order": recipe(gptq, bits=4, group=32, act_order=True),
    "gptq-4-v2-groups-of-40": recipe(gptq, bits=4, group=40, v2=True),
    "gptq-8-per-channel": recipe(gptq, bits=8, group=-1),
    "awq": awq,
    "ct-w4a16": recipe(compressed, preset="W4A16", ignore=[LEFT_OUT[0], r"re:.*1\.mlp\.up_proj"]),
    "ct-w4a16-asymmetric": recipe(compressed, preset="W4A16_ASYM", act_order=True),
    "ct-w8a16": recipe(compressed, preset="W8A16"),
    "ct-w8a8": recipe(compressed, preset="W8A8"),
    "ct-fp8": recipe(compressed, preset="FP8", kv_cache=True),
    "ct-fp8-channel": recipe(compressed, preset="FP8_DYNAMIC"),
    "ct-fp8-block": recipe(compressed, preset="FP8_BLOCK"),
    "ct-nvfp4": recipe(compressed, preset="NVFP4"),
    "ct-mxfp4": recipe(compressed, preset="MXFP4"),
    "ct-mxfp8": recipe(compressed, preset="MXFP8"),
    "fp8-block": block_fp8,
    "modelopt-fp8": recipe(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-fp8-channel": recipe(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-nvfp4": recipe(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "mlx-3": recipe(mlx, bits=3),
    "mlx-4": recipe(mlx, bits=4),
    "mlx-6": recipe(mlx, bits=6),
    "mlx-8": recipe(mlx, bits=8),
    "mlx-mxfp4": recipe(mlx, bits=4, group=32, mode="mxfp4"),
    "mlx-mxfp8": recipe(mlx, bits=8, group=32, mode="mxfp8"),
    "mlx-nvfp4": recipe(mlx, bits=4, group=16, mode="nvfp4"),
    "bnb-nf4": recipe(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bnb-fp4": recipe(bitsandbytes, load_in_4bit=True),
    "bnb-int8": recipe(bitsandbytes, load_in_8bit=True),
}


@torch.no_grad()
def export(source, folder, name, with_values=True):
    torch.manual_seed(0)
    quantised = folder / name
    plain = folder / f"{name}-values"
    quantised.mkdir(parents=True)
    values = RECIPES[name](source, quantised)
    for file in [*source.glob("tokenizer*"), *source.glob("chat_template*")]:
        shutil.copy(file, quantised)
    if not with_values:
        return
    plain.mkdir()
    tensors = dict(read_tensors(source)) | {f"{name}.weight": v for name, v in values.items()}
    config = {**json.loads((source / "config.json").read_text()), "dtype": "float32"}
    write_checkpoint(plain, config, ((name, value.float()) for name, value in tensors.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=RECIPES)
    parser.add_argument("--no-values", action="store_true")
    args = parser.parse_args()
    for chosen in args.names:
        export(args.source, args.folder, chosen, not args.no_values)
