"""Each reader, and the repacking after it, against what the format's own tool reads back."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices import repack as repacking
from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.names import EMBEDDING
from support.checkpoints.export import LEFT_OUT, RECIPES
from support.checkpoints.exported import read_checkpoint
from support.host.packing import pack

DOWN = "model.layers.2.mlp.down_proj"
# These have no layout of their own.
WIDENED = {"gptq-4-v2-groups-of-40"}


def packed(matrix):
    return repacking.repack(active_library(), matrix, "y", Part(len(matrix)))


def quantised_matrices(weights):
    return {name: w for name, w in weights.items() if isinstance(w, QuantisedMatrix)}


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_are_those_that_the_tool_reads_back(exported, recipe):
    values = dict(read_tensors(exported / f"{recipe}-values"))
    matrices = quantised_matrices(read_checkpoint(exported / recipe))
    assert DOWN + ".weight" in matrices
    for name, matrix in matrices.items():
        expected = values[name]
        size = values[name].abs().max()
        assert (matrix.dequantise() - expected).abs().max() < 1e-6 * size, name
        # Only NF4's table is not one of whole numbers, and it is held to 14 bits.
        allowed = 2**-14 * 1.01 if recipe == "bnb-nf4" else 1e-6
        found = packed(matrix).read(torch.arange(len(matrix)))
        assert (found - expected).abs().max() < allowed * size, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_matrices_keep_their_size_or_the_log_says_so(exported, recipe, caplog):
    matrix = read_checkpoint(exported / recipe)[DOWN + ".weight"]
    repacking._log_widening.cache_clear()
    with caplog.at_level(logging.WARNING):
        bits = 8 * packed(matrix).nbytes / (256 * 512)
    stored = sum(t.nbytes for name, t in read_tensors(exported / recipe) if name.startswith(DOWN))
    assert ("widened without loss" in caplog.text) == (recipe in WIDENED)
    assert bits <= (8 if recipe in WIDENED else 1.1 * 8 * stored / (256 * 512))


@pytest.mark.parametrize("recipe", ["awq", "ct-w4a16"])
def test_ignore_list_may_name_one_part_of_a_merged_matrix(exported, recipe):
    weights = read_checkpoint(exported / recipe)
    plain = {name for name in weights.keys() - quantised_matrices(weights).keys() if "proj" in name}
    assert plain == {f"{module}.weight" for module in LEFT_OUT}


def test_mlx_embedding_stays_quantised(exported):
    assert read_checkpoint(exported / "mlx-4")[EMBEDDING].coding.bits == 4


def test_gptq_zero_point_conventions_differ_by_one_step(exported):
    folder = exported / "gptq-4-act-order"
    name = DOWN + ".weight"
    first, second = (
        read_checkpoint(folder, checkpoint_format=f)[name] for f in ("gptq", "gptq_v2")
    )
    steps = dict(read_tensors(folder))[DOWN + ".scales"].T[:, first.positions // 32]
    torch.testing.assert_close(second.dequantise() - first.dequantise(), steps.float())


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("gptq-4", {"bits": 3}, "GPTQ.*bits is 3"),
        ("gptq-4", {"bits": 8}, r"GPTQ.*qweight has shape \(32, 256\).*\(64, 256\)"),
        ("gptq-4", {"group_size": 64}, "GPTQ.*qzeros has shape"),
        ("gptq-4", {"group_size": 0}, "GPTQ.*group_size is 0"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "GPTQ.*checkpoint_format is 'marlin'"),
        ("gptq-4", {"dynamic": {"-:.*down_proj": {}}}, "GPTQ.*down_proj is quantised, but"),
        ("gptq-4", {"dynamic": {"(": {}}}, "GPTQ.*malformed"),
        ("gptq-4", {"quant_method": "awq"}, "AWQ.*qweight has shape"),
        ("awq", {"modules_to_not_convert": ["o_proj"]}, "AWQ.*o_proj is quantised, but"),
        ("ct-w4a16", {"format": "marlin-24"}, "compressed-tensors.*'marlin-24'"),
        ("ct-w4a16", {"transform_config": {"config_groups": 1}}, "rotates activations"),
        ("ct-w4a16", {"config_groups": {"W3X": ["Linear"]}}, "config_groups cannot be read"),
        ("ct-w4a16", {"config_groups": {"W8A16": ["Linear"]}}, "compressed-tensors.*has shape"),
        ("ct-w4a16", {"ignore": ["re:.*q_proj"]}, "q_proj is quantised, but"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "FP8.*weight_scale_inv has shape"),
        ("fp8-block", {"fmt": "e5m2"}, "FP8.*fmt is 'e5m2'"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "ModelOpt.*'W4A8_AWQ'"),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, "ModelOpt.*lacks .*weight_scale_2"),
        ("mlx-4", {"mode": "mxfp6"}, "MLX.*mode is 'mxfp6'"),
        ("mlx-4", {"mode": "mxfp4"}, r"MLX.*group size of mxfp4 is \(4, 64\)"),
        ("mlx-4", {"bits": 8}, "MLX.*has shape"),
        ("bnb-nf4", {"bnb_4bit_quant_type": "fp4"}, "bitsandbytes.*lacks .*fp4"),
        ("bnb-nf4", {"load_in_8bit": True}, "bitsandbytes.*torch.uint8.*torch.int8"),
    ],
)
def test_config_that_cannot_be_right_names_the_format_and_cause(
    exported, recipe, settings, message
):
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(exported / recipe, **settings)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_tensor_that_carries_values_is_needed_whole(exported, recipe):
    optional = ("bias", "g_idx", "shape", "format", "amax", "input_scale", "input_global_scale")
    names = [name for name, _ in read_tensors(exported / recipe) if name.startswith(DOWN)]
    for name in [name for name in names if not name.endswith(optional)]:
        with pytest.raises(CheckpointError, match="Cannot load this"):
            read_checkpoint(exported / recipe, lambda tensors, name=name: tensors.pop(name))

        def cut(tensors, name=name):
            tensors[name] = tensors[name].flatten()[1:]

        with pytest.raises(CheckpointError, match="Cannot load this"):
            read_checkpoint(exported / recipe, cut)


def test_group_index_outside_the_scales_is_refused(exported):
    def change(tensors):
        tensors[DOWN + ".g_idx"] = tensors[DOWN + ".g_idx"] + 1

    with pytest.raises(CheckpointError, match="g_idx names groups that have no scale"):
        read_checkpoint(exported / "gptq-4-act-order", change)


@pytest.mark.parametrize(("recipe", "code"), [("fp8-block", 0x7F), ("ct-mxfp8", 0xFF)])
def test_fp8_code_for_nan_stops_the_load_and_names_its_matrix(exported, tmp_path, recipe, code):
    """The kernels would multiply it as 480."""
    folder = shutil.copytree(exported / recipe, tmp_path / "model")
    name = f"{DOWN}.weight"
    (file,) = (file for file in folder.glob("*.safetensors") if name in load_file(file))
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors[name].view(torch.uint8)[-1, -1] = code
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=f"{name} .*a weight is not a number"):
        pack(folder, tmp_path / "cache")


def test_quantised_config_on_plain_weights_is_refused(exported):
    with pytest.raises(CheckpointError, match=r"GPTQ.*no matrix is"):
        read_checkpoint(exported / "gptq-4", tensors=read_tensors(exported / "source"))
