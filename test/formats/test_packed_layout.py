"""An entry in the cache outlives an upgrade, so the packed bytes may change only with the version.

When a digest differs, raise LAYOUT_VERSION and record the digests under the new number.
Never change those that a released number has.
"""

import json
import zlib
from pathlib import Path

import pytest
import torch

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.repack import repack
from sglang_cohere.cpu.matrices.storage import LAYOUTS, Storage
from sglang_cohere.cpu.snapshots import LAYOUT_VERSION
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.weights.formats.gguf_blocks import BLOCK_TYPES, GgufBlocks
from sglang_cohere.weights.formats.reader import Stored
from sglang_cohere.weights.gguf.header import tensor_types, type_number
from support.checkpoints.export import RECIPES
from support.checkpoints.exported import read_checkpoint
from support.checkpoints.gguf_models import write_gguf
from support.host.packing import digest_of, pack
from support.models import BLOCKY, COMMAND_A_PLUS, COMMAND_R, COMPASS, MOE, NORTH, write_model

RECORD = Path(__file__).with_name("packed_layouts.json")
# Bytes under this mask are finite as FP8 and as float16.
FINITE = 0xBF
LORA = ("--enable-lora", "--max-lora-rank", "4", "--lora-target-modules", "all")
MODELS = {
    "qk-norm in float16": (COMMAND_R, "--dtype", "float16"),
    "lora in bfloat16": (SMALL, "--dtype", "bfloat16", *LORA),
    "experts and a tower in int8": (COMMAND_A_PLUS, "--quantization", "int8"),
    "compass in float32": (COMPASS, "--dtype", "float32"),
    "calibrated": (NORTH, "--quantization", "int4"),
}


def assert_recorded(case, digest):
    recorded = json.loads(RECORD.read_text()).get(str(LAYOUT_VERSION), {})
    assert digest == recorded.get(case), f'"{case}": "{digest}". {__doc__}'


def numbers(name, shape, count):
    """Whole numbers below `count`. PyTorch's random ones may differ from machine to machine."""
    places = torch.arange(torch.Size(shape).numel()) + zlib.crc32(name.encode()) % 9973
    return ((places * places * 7 + places * 40503) % 65521 % count).view(shape)


def exact_weights(tensors):
    for name, tensor in tensors.items():
        tensors[name] = ((numbers(name, tensor.shape, 127) - 63) / 256).to(tensor.dtype)


def exact_codes(tensors):
    """Keeps only the form of what a tool has written, since its rounding depends on the machine."""
    for name, tensor in tensors.items():
        if name.endswith("g_idx"):
            tensors[name] = tensor.sort().values.view(4, -1).T.flatten()
        elif "quant_state" in name:
            state = json.loads(bytes(tensor.tolist()))
            state |= {"nested_offset": 0.5} if "nested_offset" in state else {}
            tensors[name] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        elif name.endswith(("_shape", "_format", ".quant_map")):
            continue
        elif tensor.is_floating_point():
            tensors[name] = ((1 + numbers(name, tensor.shape, 7)) / 8).to(tensor.dtype)
        else:
            content = numbers(name, [tensor.nbytes], 256).to(torch.uint8) & FINITE
            if "scale" in name:  # An exponent.
                content = 120 + content % 7
            tensors[name] = content.view(tensor.dtype).view(tensor.shape)


def digest_of_shares(matrix):
    """A rank's share may begin inside a group, and then has another layout."""
    shares = (matrix[:40], matrix[:40][:, 100:228])
    return digest_of([repack(active_library(), s, "y", Part(40)).snapshot() for s in shares])


@pytest.mark.parametrize("case", MODELS)
def test_models_entry_changes_only_with_the_version(tmp_path, case):
    config, *flags = MODELS[case]
    path = write_model(tmp_path / "model", config, exact_weights)
    _, snapshot = pack(path, tmp_path / "cache", *flags)
    # Calibration's sums depend on the machine. The test of rounding has that layout's bytes.
    assert_recorded(case, digest_of(snapshot, with_values=case != "calibrated"))


def test_quantised_models_entry_changes_only_with_the_version(tmp_path, own_cache):
    source = write_model(tmp_path / "source", BLOCKY, exact_weights)
    file = write_gguf(source, tmp_path / "model.gguf", ["Q8_0", "F16", "Q4_0"])
    assert_recorded("gguf model", digest_of(pack(file, tmp_path / "packed")[1]))


@pytest.mark.parametrize("quantization", LAYOUTS)
def test_rounded_weights_change_only_with_the_version(quantization):
    matrix = Storage(torch.bfloat16, quantization).matrix(300, {"y": Part(40)}, lookup=True)
    matrix.write((numbers("y", (40, 300), 127) - 63) / 256, "y")
    assert_recorded(quantization, digest_of(matrix.snapshot()))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_gguf_blocks_change_only_with_the_version(kind):
    number = type_number(kind)
    _, count, size = tensor_types()[number]
    blocks = numbers(kind, (40, 512 // count * size), 256).to(torch.uint8) & FINITE
    tensors = {"m.qweight": blocks, "m.qweight_type": torch.tensor(number, dtype=torch.uint8)}
    assert_recorded(kind, digest_of_shares(GgufBlocks({}).read(Stored(tensors, "m", (40, 512)))))


@pytest.mark.parametrize("recipe", RECIPES)
def test_other_formats_change_only_with_the_version(exported, recipe):
    matrix = read_checkpoint(exported / recipe, exact_codes)["model.layers.0.mlp.down_proj.weight"]
    assert_recorded(recipe, digest_of_shares(matrix))


@pytest.mark.parametrize(
    ("quantization", "overrides", "is_shared"),
    [
        ("int8", {"logit_scale": 1, "rope_theta": 9, "sliding_window": 5}, True),
        ("int8", {"rms_norm_eps": 0.1, "num_experts_per_tok": 1, "norm_topk_prob": False}, True),
        ("int4", {"logit_scale": 1}, True),
        ("int4", {"rope_theta": 9}, False),
    ],
)
def test_starts_share_an_entry_where_they_pack_the_same(
    tmp_path, quantization, overrides, is_shared
):
    path = write_model(tmp_path / "model", MOE)
    flags = ("--quantization", quantization)
    name, snapshot = pack(path, tmp_path / "first", *flags)
    flags += ("--json-model-override-args", json.dumps(overrides))
    other_name, other = pack(path, tmp_path / "second", *flags)
    assert (name == other_name) == (digest_of(snapshot) == digest_of(other)) == is_shared
