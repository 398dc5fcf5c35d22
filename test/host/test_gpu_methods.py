"""What SGLang's own quantisation methods get from our model. No GPU arithmetic runs here."""

import shutil

import gguf
import pytest
import torch

from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.gguf import folder as gguf_folder
from sglang_cohere.weights.names import EMBEDDING, sources_of
from support.checkpoints.export import LEFT_OUT
from support.checkpoints.gguf_models import write_gguf, write_moe_gguf
from support.checkpoints.rearranged import with_experts, with_tower
from support.host.gpu_loading import load_as_on_a_gpu
from support.models import BLOCKY, BLOCKY_MOE, write_model

SPEC = parse_spec(BLOCKY)
PLAIN = "UnquantizedLinearMethod"
# The same for every part of a merged matrix, and kept once.
SHARED_LEAVES = ("g_idx", "weight_shape")


def assert_filled_from(tensors, parameters):
    """Each parameter is its sources side by side, along whichever axis holds the outputs."""
    for name, found in parameters.items():
        sources = [torch.atleast_1d(tensors[s]) for s in sources_of(name, SPEC) if s in tensors]
        if name.endswith(SHARED_LEAVES) or ".attn." in name:
            continue
        assert sources, f"nothing fills {name}"
        if "embed_tokens" in name:
            found = found[: len(sources[0])]  # SGLang pads the vocabulary.
        sources = [source.to(found.dtype).view(torch.uint8) for source in sources]
        joined = [torch.cat([source.flatten() for source in sources])]
        if sources[0].dim() == 2 and len({len(source) for source in sources}) == 1:
            joined.append(torch.cat(sources, dim=1).flatten())
        assert any(torch.equal(found.flatten().view(torch.uint8), way) for way in joined), name


@pytest.mark.parametrize(
    "recipe",
    [
        "gptq-4",
        "awq",
        "ct-w4a16",
        "ct-w8a16",
        "ct-w8a8",
        "ct-fp8",
        "ct-fp8-block",
        "ct-nvfp4",
        "fp8-block",
        "modelopt-fp8",
        "modelopt-nvfp4",
    ],
)
def test_every_weight_and_scale_reaches_its_place_in_a_merged_layer(exported, recipe):
    loaded = load_as_on_a_gpu(exported / recipe)
    assert_filled_from(dict(read_tensors(exported / recipe)), loaded["parameters"])
    plain = {name for name, method in loaded["methods"].items() if method == PLAIN}
    if recipe == "fp8-block":
        assert plain == {f"model.layers.{index}.self_attn.qkv_proj" for index in range(4)}
    else:
        assert plain == set(LEFT_OUT if recipe in ("awq", "ct-w4a16") else ())
    if recipe == "ct-fp8":
        scales = (loaded["parameters"][f"model.layers.3.self_attn.attn.{n}_scale"] for n in "kv")
        assert list(map(float, scales)) == pytest.approx([0.03, 0.02], rel=0.01)


def test_gguf_blocks_reach_sglangs_method_with_the_tied_embedding(exported, tmp_path):
    file = write_gguf(exported / "source", tmp_path / "m.gguf", ["Q6_K", "Q4_K", "Q8_0"])
    loaded = load_as_on_a_gpu(file)
    folder = gguf_folder.ensure_folder(file)
    assert set(loaded["methods"].values()) == {"GGUFLinearMethod", "GGUFEmbeddingMethod"}
    tensors = dict(gguf_folder.read_tensors(folder))
    shutil.rmtree(folder)
    kept = {name: value for name, value in loaded["parameters"].items() if "_type" not in name}
    assert_filled_from(tensors, kept)


def awq_weights(codes, zeros, scales):
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition

    return awq_dequantize_decomposition(codes, scales.float(), zeros)


def gptq_weights(codes, _, scales):
    levels = codes.T.contiguous().view(torch.uint8).T.float() - 128
    return levels * scales.float().repeat_interleave(64, 0)


@pytest.mark.parametrize(
    ("bits", "method", "dequantise", "most_steps"),
    # A bfloat16 scale is off by up to 2^-8 of itself, and a 4-bit zero point is up to 16 scales.
    [(4, "AWQ", awq_weights, 16 * 2**-8), (8, "GPTQ", gptq_weights, 0.501)],
)
def test_mlx_is_presented_to_a_method_of_sglang(exported, bits, method, dequantise, most_steps):
    loaded = load_as_on_a_gpu(exported / f"mlx-{bits}")
    values = dict(read_tensors(exported / f"mlx-{bits}-values"))
    parameters = loaded["parameters"]
    assert torch.equal(parameters[EMBEDDING][:331], values[EMBEDDING].bfloat16())
    module = "model.layers.1.self_attn.qkv_proj"
    assert loaded["methods"][module].startswith(method)
    codes, zeros, scales = (parameters[f"{module}.{n}"] for n in ("qweight", "qzeros", "scales"))
    expected = torch.cat([values[name] for name in sources_of(f"{module}.weight", SPEC)]).T
    moved = (dequantise(codes, zeros, scales) - expected) / scales.repeat_interleave(64, 0)
    assert moved.abs().max() <= most_steps


def test_bitsandbytes_gets_its_loader_with_no_flag(exported):
    assert load_as_on_a_gpu(exported / "bnb-nf4")["load_format"] == "bitsandbytes"


@pytest.mark.parametrize("recipe", ["awq", pytest.param("ct-w4a16", marks=pytest.mark.slow)])
def test_tower_that_the_settings_do_not_mention_stays_unquantised(exported, tmp_path, recipe):
    methods = load_as_on_a_gpu(with_tower(exported / recipe, tmp_path))["methods"]
    plain = {name for name, method in methods.items() if method == PLAIN}
    assert plain == {name for name in methods if name.startswith("vision_tower")} | set(LEFT_OUT)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ct-fp8-channel", "fp8-block"])
def test_each_experts_weights_and_scales_reach_sglangs_fused_experts(exported, tmp_path, recipe):
    parameters = load_as_on_a_gpu(with_experts(exported / recipe, tmp_path))["parameters"]
    stored = dict(read_tensors(tmp_path))
    experts = "model.layers.2.mlp.experts"
    for leaf in ("weight", "weight_scale_inv" if recipe == "fp8-block" else "weight_scale"):
        parts = [stored[f"{experts}.3.{name}_proj.{leaf}"].float() for name in ("gate", "up")]
        assert torch.equal(parameters[f"{experts}.w13_{leaf}"][3].float(), torch.cat(parts))


def test_north_gguf_experts_are_stacked_for_sglangs_method(tmp_path):
    source = write_model(tmp_path / "source", BLOCKY_MOE)
    file = write_moe_gguf(source, tmp_path / "north.gguf", "Q8_0")
    parameters = load_as_on_a_gpu(file, "--tokenizer-path", str(source))["parameters"]
    shutil.rmtree(gguf_folder.ensure_folder(file, with_tokenizer=False))
    stored = dict(read_tensors(source))
    experts = "model.layers.2.mlp.experts"
    for matrix, parts in (("w13", ("gate", "up")), ("w2", ("down",))):
        blocks = parameters[f"{experts}.{matrix}_qweight"]
        assert len(blocks) == BLOCKY_MOE["num_experts"]
        found = torch.from_numpy(gguf.dequantize(blocks[3].numpy(), gguf.GGMLQuantizationType.Q8_0))
        expected = torch.cat([stored[f"{experts}.3.{part}_proj.weight"] for part in parts]).float()
        torch.testing.assert_close(found, expected, atol=expected.abs().max() / 127, rtol=0)


@pytest.mark.parametrize(("rearrange", "kind"), [(with_tower, "vision"), (with_experts, "MoE")])
def test_bitsandbytes_that_sglang_cannot_load_is_refused_by_name(
    exported, tmp_path, rearrange, kind
):
    with pytest.raises(ValueError, match=f"bitsandbytes checkpoint of an? {kind} model"):
        load_as_on_a_gpu(rearrange(exported / "bnb-nf4", tmp_path))
