"""A damaged checkpoint gives matrices that our kernels take, or a CheckpointError."""

import contextlib
import copy
import functools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices.checkpoint_matrix import QuantisedMatrix
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.repack import repack
from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.choice import naming_format, read_matrices, reader_for
from sglang_cohere.weights.gguf import folder as gguf_folder
from sglang_cohere.weights.gguf.config import config_of
from sglang_cohere.weights.gguf.files import is_cohere_gguf, read_header
from sglang_cohere.weights.gguf.header import Header
from sglang_cohere.weights.gguf.tokenizer import write_tokenizer
from support.checkpoints.export import RECIPES
from support.checkpoints.exported import read_checkpoint
from support.checkpoints.gguf_models import write_gguf
from support.models import BLOCKY, write_model
from support.mutations import damaged_bytes, damaged_json

MODULE = "model.layers.0.mlp.down_proj"
WORDS = ["bits", "group_size", "dynamic", "ignore", "re:(", "-:.*", "weight_block_size", MODULE]
WORDS += ["strategy", "block_structure", "mode", "format", "quant_algo", "gptq", "awq", "fp8"]
DAMAGE = [
    lambda tensor: None,
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.flatten()[:1],
    lambda tensor: tensor.flatten()[:0],
    lambda tensor: tensor[None],
    lambda tensor: tensor.t() if tensor.dim() < 3 else tensor,
    lambda tensor: torch.atleast_1d(tensor)[1:],
    lambda tensor: torch.atleast_1d(tensor)[..., 1:],
    lambda tensor: tensor.float(),
    lambda tensor: tensor.float().to(torch.int32),
    lambda tensor: torch.zeros_like(tensor),
    lambda tensor: (tensor.flatten().view(torch.uint8) | 255).view(tensor.dtype).view(tensor.shape),
]
TINY = {**BLOCKY, "num_hidden_layers": 1, "vocab_size": 260}


def load(config, tensors):
    """As far as a CPU's loader goes with one matrix."""
    if not (reader := reader_for(config["quantization_config"])):
        return
    with naming_format(reader):
        reader.check()
    spec = parse_spec(config)
    matrix = dict(read_matrices(reader, spec, tensors)).get(f"{MODULE}.weight")
    if isinstance(matrix, QuantisedMatrix):
        assert matrix.dequantise().shape == (spec.hidden_size, spec.intermediate_size)
        with contextlib.suppress(FloatingPointError):  # The loader names the tensor.
            repack(active_library(), matrix, "down", Part(len(matrix)))


@functools.cache
def stored(folder):
    return json.loads((folder / "config.json").read_text()), dict(read_tensors(folder))


@given(recipe=st.sampled_from(list(RECIPES)), data=st.data())
def test_damaged_settings_or_tensors_are_refused_or_load(exported, recipe, data):
    config, tensors = map(dict, stored(exported / recipe))
    if data.draw(st.booleans(), "in the settings"):
        config["quantization_config"] = data.draw(
            damaged_json(config["quantization_config"], WORDS)
        )
    else:
        name = data.draw(st.sampled_from([name for name in tensors if name.startswith(MODULE)]))
        tensors[name] = DAMAGE[data.draw(st.integers(0, len(DAMAGE) - 1))](tensors[name])
    with contextlib.suppress(CheckpointError):
        load(config, [(name, tensor) for name, tensor in tensors.items() if tensor is not None])


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write_gguf(write_model(folder, TINY), folder / "a.gguf", ["Q4_K", "Q8_0"])


def load_gguf(file):
    if is_cohere_gguf(file):
        folder = gguf_folder.ensure_folder(file)
        config = json.loads((folder / "config.json").read_text())
        tensors = list(gguf_folder.read_tensors(folder))
        if "quantization_config" in config:
            load(config, tensors)


@given(data=st.data())
def test_damaged_gguf_header_is_refused_or_loads(gguf_file, scratch_file, own_cache, data):
    gguf_bytes = gguf_file.read_bytes()
    pieces = [b"\0" * 4, b"\xff" * 4, *(bytes([kind]) for kind in range(40))]
    end = gguf_bytes.index(b"output_norm.weight") + 60
    # The tokens make up most of a header, so the parts around them get half of the damage.
    start = data.draw(st.sampled_from([0, gguf_bytes.index(b"tokenizer.ggml.token_type") + 1000]))
    within = data.draw(st.sampled_from([800, end - start]))
    rest = data.draw(damaged_bytes(gguf_bytes[start:end], pieces, within))
    scratch_file.write_bytes(gguf_bytes[:start] + rest + gguf_bytes[end:])
    with contextlib.suppress(CheckpointError):
        load_gguf(scratch_file)


@pytest.fixture(scope="module")
def header(gguf_file):
    whole = read_header([gguf_file])
    short = {key: value[:4] for key, value in whole.fields.items() if isinstance(value, list)}
    return Header(whole.fields | short, whole.tensors)


@given(data=st.data())
def test_gguf_field_of_another_type_is_refused_or_read(header, tmp_path, data):
    keys = [f"tokenizer.{key}" for key in ("chat_template", "chat_templates", "ggml.merges")]
    keys += [
        f"cohere2.{key}" for key in ("attention.sliding_window_pattern", "rope.dimension_count")
    ]
    fields = data.draw(damaged_json(header.fields, [*keys, "cohere2moe", "command-r"]))
    with contextlib.suppress(CheckpointError):
        assert parse_spec(config_of(Header(fields, header.tensors)))
    with contextlib.suppress(CheckpointError):
        write_tokenizer(fields, tmp_path)


def test_float_width_that_compressed_tensors_lacks_is_refused(exported):
    config, tensors = copy.deepcopy(stored(exported / "ct-fp8"))
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["num_bits"] = 5
    with pytest.raises(CheckpointError, match="compressed-tensors checkpoint"):
        load(config, tensors.items())


@pytest.mark.parametrize("key", ["cohere2.attention.head_count", "tokenizer.ggml.tokens"])
def test_gguf_field_that_is_null_is_refused(header, key):
    with pytest.raises(CheckpointError, match="header is malformed"):
        config_of(Header({**header.fields, key: None}, header.tensors))


@pytest.mark.parametrize("recipe", ["gptq-4", "mlx-4"])
def test_width_that_is_not_a_whole_number_is_refused(exported, recipe):
    with pytest.raises(CheckpointError, match=r"bits is 4\.0"):
        read_checkpoint(exported / recipe, bits=4.0)


def test_empty_gguf_tensor_is_refused(gguf_file, scratch_file):
    data = bytearray(gguf_file.read_bytes())
    name = b"blk.0.ffn_down.weight"
    rows = data.index(name) + len(name) + 12
    data[rows : rows + 8] = bytes(8)
    scratch_file.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{name.decode()} is empty"):
        read_header([scratch_file])


def test_misaligned_gguf_tensor_is_refused(gguf_file, scratch_file):
    data = bytearray(gguf_file.read_bytes())
    name = b"blk.0.attn_norm.weight"
    data[data.index(name) + len(name) + 16] += 1  # The low byte of its offset.
    scratch_file.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{name.decode()} is misaligned"):
        read_header([scratch_file])


def test_gguf_array_of_absurd_length_is_refused(gguf_file, scratch_file):
    data = bytearray(gguf_file.read_bytes())
    name = b"tokenizer.ggml.token_type"
    length = data.index(name) + len(name) + 8
    data[length : length + 8] = (2_000_000).to_bytes(8, "little")
    scratch_file.write_bytes(data)
    with pytest.raises(CheckpointError, match="an array states 2,000,000 items"):
        read_header([scratch_file])


def test_quantised_gguf_vector_is_refused(gguf_file, scratch_file, own_cache):
    data = bytearray(gguf_file.read_bytes())
    name = b"output_norm.weight"
    data[data.index(name) + len(name) + 12] = 12  # Its type becomes Q4_K.
    scratch_file.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"vector model\.norm\.weight as Q4_K"):
        load_gguf(scratch_file)


def test_gguf_template_that_is_not_text_is_refused(header, tmp_path):
    with pytest.raises(CheckpointError, match="malformed tokenizer"):
        write_tokenizer({**header.fields, "tokenizer.chat_template": [{}]}, tmp_path)
