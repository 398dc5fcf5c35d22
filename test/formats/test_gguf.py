import dataclasses
import json
import shutil

import gguf
import pytest
import torch
from huggingface_hub import ModelInfo
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sglang_cohere.cli.main import run
from sglang_cohere.cpu.library import active_library
from sglang_cohere.cpu.matrices.packed import Part
from sglang_cohere.cpu.matrices.repack import _log_widening, repack
from sglang_cohere.evals.checkpoint import read_tensors as read_safetensors
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.formats.gguf_blocks import BLOCK_TYPES, GgufBlocks
from sglang_cohere.weights.formats.reader import Stored
from sglang_cohere.weights.gguf.files import is_cohere_gguf, parts_of
from sglang_cohere.weights.gguf.folder import ensure_folder, read_tensors
from sglang_cohere.weights.gguf.header import parse_header, type_number
from sglang_cohere.weights.gguf.hub import fetch_split_file
from support.checkpoints.exported import read_checkpoint
from support.checkpoints.gguf_models import (
    PACKAGE_TYPES,
    blocks_of,
    quantise_with_llama_cpp,
    rounded_by_llama_cpp,
    write_gguf,
    write_moe_gguf,
    write_values,
)
from support.external.published import coheres_tokenizer
from support.models import BLOCKY, BLOCKY_COMMAND_R, MOE, write_model

TEXT = "In 1871, Zoe\u0308 paid 90817263€ — didn't she?\r\n\n  多少钱 <|END_OF_TURN_TOKEN|> 🙂"


pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"), BLOCKY)


def read_gguf(file):
    folder = ensure_folder(file)
    return read_checkpoint(folder, tensors=read_tensors(folder))


def assert_multiplies(packed, weights):
    for tokens in (1, 3, 17):
        # Every run of these rounds without loss.
        x = torch.randint(-1, 2, (tokens, weights.shape[1])).float()
        packed.multiply(x, {"y": (out := torch.empty(tokens, len(weights)))})
        assert (out - x @ weights.T).abs().max() < 1e-5 * out.abs().max()


def assert_same_weights(file, source, tmp_path):
    values = dict(read_safetensors(write_values(file, source, tmp_path / "values")))
    weights = read_gguf(file)
    assert weights.keys() == values.keys()
    for name, matrix in weights.items():
        found = matrix
        if not isinstance(matrix, torch.Tensor):
            packed = repack(active_library(), matrix, "y", Part(len(matrix)))
            found = packed.read(torch.arange(len(matrix)))
            if "proj" in name:
                is_iq4 = matrix.coding == BLOCK_TYPES["IQ4_XS"][0]
                bound = 1.03 if matrix.bits_per_weight > 4.3 or is_iq4 else 1.11
                assert 8 * packed.nbytes / found.numel() < bound * matrix.bits_per_weight
                assert_multiplies(packed, values[name])
        assert (found - values[name]).abs().max() <= 1e-6 * values[name].abs().max(), name


def assert_same_in_any_share(kind, blocks, values):
    number = torch.tensor(type_number(kind), dtype=torch.uint8)
    stored = Stored({"m.qweight": blocks, "m.qweight_type": number}, "m", values.shape)
    whole = GgufBlocks({}).read(stored)
    for columns in (slice(None), slice(384, 768), slice(100, 900)):
        packed = repack(active_library(), whole[:, columns], "y", Part(len(values)))
        torch.testing.assert_close(
            packed.read(torch.arange(len(values))), values[:, columns], atol=1e-6, rtol=1e-6
        )
        assert_multiplies(packed, values[:, columns])


@pytest.mark.parametrize("kind", PACKAGE_TYPES)
def test_blocks_keep_their_values_in_any_share(kind):
    torch.manual_seed(0)
    blocks = blocks_of(torch.randn(70, 1024).numpy(), kind)
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert_same_in_any_share(kind, torch.from_numpy(blocks), torch.from_numpy(values))


@pytest.mark.parametrize("kind", PACKAGE_TYPES)
def test_blocks_keep_their_values_and_their_size(source, tmp_path, kind):
    assert_same_weights(write_gguf(source, tmp_path / "m.gguf", [kind]), source, tmp_path)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_of_llama_cpps_own_library_keep_their_values_in_any_share(kind):
    torch.manual_seed(0)
    assert_same_in_any_share(kind, *rounded_by_llama_cpp(torch.randn(70, 1024), kind))


def test_widened_share_is_logged_once_with_its_type_and_both_widths(source, tmp_path, caplog):
    weights = read_gguf(write_gguf(source, tmp_path / "m.gguf", ["Q3_K"]))
    whole = weights["model.layers.0.mlp.down_proj.weight"][:64]
    _log_widening.cache_clear()
    repack(active_library(), whole, "y", Part(64))
    assert "widened" not in caplog.text
    for half_a_block in (whole[:, :128], whole[:, 128:256]):
        packed = repack(active_library(), half_a_block, "y", Part(64))
    assert [message for message in caplog.messages if "widened" in message] == [
        "sglang-cohere: no CPU layout fits some GGUF Q3_K matrices, so they are widened without "
        f"loss from 3.4 to {8 * packed.nbytes / (64 * 128):.1f} bits a weight."
    ]


@pytest.mark.parametrize(
    "kind",
    [
        "Q8_0",
        "Q4_0",
        "Q5_0",
        "Q5_1",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_XS",
        "Q2_K",
        "IQ2_M",
        "IQ3_M",
        "TQ1_0",
    ],
)
def test_files_of_llama_cpp_keep_their_values(source, tmp_path, kind):
    file = quantise_with_llama_cpp(write_gguf(source, tmp_path / "f.gguf"), tmp_path / "q", kind)
    assert_same_weights(file, source, tmp_path)


def test_any_part_of_a_split_file_stands_for_all(source, tmp_path):
    kinds = ["Q8_0", "F16", "Q4_K", "BF16"]
    first = write_gguf(source, tmp_path / "m.gguf", kinds, split_max_tensors=13)
    first, middle, last = parts_of(first)
    assert is_cohere_gguf(last)
    assert_same_weights(middle, source, tmp_path)
    with pytest.raises(CheckpointError, match="one of 3 GGUF parts with 34 tensors, but 13"):
        ensure_folder(first.rename(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").rename(first)
    last.unlink()
    with pytest.raises(CheckpointError, match=f"missing: {last}"):
        ensure_folder(first)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
@pytest.mark.parametrize("config", [BLOCKY, BLOCKY_COMMAND_R], ids=["cohere2", "command-r"])
def test_config_comes_from_the_file(tmp_path, config, kind):
    file = write_gguf(write_model(tmp_path / "source", config), tmp_path / "m.gguf", [kind])
    found = json.loads((ensure_folder(file) / "config.json").read_text())
    spec = parse_spec(found)
    expected = parse_spec(config)
    assert spec.norm.eps == pytest.approx(expected.norm.eps)
    assert dataclasses.replace(spec, norm=expected.norm) == expected
    assert found["architectures"] == config["architectures"]
    assert found["dtype"] == {"F16": "float16", "BF16": "bfloat16"}[kind]
    assert "quantization_config" not in found


def test_real_tokenizer_and_named_templates_come_from_the_file(tmp_path):
    original = Tokenizer.from_str(coheres_tokenizer())
    source = write_model(tmp_path / "source", BLOCKY)
    special = {"bos_token": "<BOS_TOKEN>", "eos_token": "<EOS_TOKEN>"}
    PreTrainedTokenizerFast(tokenizer_object=original, **special).save_pretrained(source)
    templates = {"default": "{{ bos_token }}A", "tool_use": "B", "rag": "C"}

    def add_templates(writer):
        writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items()])

    folder = ensure_folder(write_gguf(source, tmp_path / "m.gguf", change=add_templates))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = original.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == original.decode(ids)
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (6, templates)
    assert json.loads((folder / "config.json").read_text())["eos_token_id"] == [6, 255001]


@pytest.mark.parametrize("rule", ["tiny_aya", "cohere2moe"])
def test_tiny_aya_and_north_cut_numbers_into_threes(source, tmp_path, rule):
    file = write_gguf(source, tmp_path / "m.gguf", change=lambda w: w.add_tokenizer_pre(rule))
    splitter = Tokenizer.from_file(str(ensure_folder(file) / "tokenizer.json")).pre_tokenizer
    pieces = [piece for piece, _ in splitter.pre_tokenize_str("It's 90817263")]
    assert pieces == ["It's", "Ġ", "90", "817", "263"]


def test_header_is_what_the_package_reads(source, tmp_path):
    def add_every_kind_of_value(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(f"x.{kind}", 7)
        writer.add_bool("x.flag", True)
        writer.add_string("x.text", TEXT)
        writer.add_array("x.flags", [True, False])
        writer.add_custom_alignment(128)

    file = write_gguf(source, tmp_path / "m.gguf", ["Q4_K", "IQ2_S"], add_every_kind_of_value)
    header, reader = parse_header(file), gguf.GGUFReader(file)
    assert header.fields == {n: f.contents() for n, f in reader.fields.items() if n[:5] != "GGUF."}
    places = {t.name: (t.data_offset, t.n_bytes, t.tensor_type.name) for t in reader.tensors}
    assert {name: tensor[1:4] for name, tensor in header.tensors.items()} == places


@pytest.mark.parametrize("name", ["/Q8/m-Q8_0-00002-of-00003.gguf", ":Q8_0"])
@pytest.mark.parametrize("architecture", ["cohere2", "llama"])
def test_reference_to_a_split_file_fetches_every_part(
    source, tmp_path, monkeypatch, name, architecture
):
    (remote := tmp_path / "remote" / "Q8").mkdir(parents=True)
    name_it = lambda writer: writer.add_string("general.architecture", architecture)  # noqa: E731
    write_gguf(source, remote / "m-Q8_0.gguf", ["Q8_0"], name_it, split_max_tensors=13)
    snapshot = tmp_path / "snapshots" / "c0ffee"

    def download(repository, file, revision):
        assert (repository, revision) in {("someone/model", "v1"), ("someone/model", "c0ffee")}
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote.parent / file, snapshot / file)

    files = [{"rfilename": f"Q8/{file.name}"} for file in remote.iterdir()]
    info = ModelInfo(id="someone/model", siblings=files, gguf={"architecture": architecture})
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: info)
    first = fetch_split_file(f"someone/model{name}", "v1")
    if architecture == "llama":
        assert first is None
    else:
        assert_same_weights(first, source, tmp_path)


@pytest.mark.parametrize("share", [0.0002, 0.002, 0.5, 0.9999])
def test_cut_off_file_is_refused(source, tmp_path, share):
    file = write_gguf(source, tmp_path / "m.gguf", ["Q4_0"])
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(CheckpointError, match=r"GGUF file .*m\.gguf is cut off"):
        read_gguf(file)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (
            "Q4_0",
            lambda w: setattr(w.tensors[0]["token_embd.weight"], "dtype", 144),
            "type 144.*forks",
        ),
        ("Q4_0", lambda w: w.add_feed_forward_length(256), "GGUF.*gate_proj.qweight has shape"),
        ("Q4_0", lambda w: w.kv_data[0].pop("cohere2.block_count"), "lacks 'cohere2.block_count'"),
        ("Q4_0", lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN), "rotary scaling"),
        ("Q4_0", lambda w: w.add_tokenizer_pre("qwen2"), "'qwen2'.*--tokenizer-path"),
        ("Q4_0", lambda w: w.add_tokenizer_model("none"), "no byte-level BPE.*--tokenizer-path"),
    ],
)
def test_file_that_we_cannot_run_names_the_cause(source, tmp_path, kind, change, message):
    with pytest.raises(CheckpointError, match=message):
        read_gguf(write_gguf(source, tmp_path / "m.gguf", [kind], change))


def test_replaced_file_is_read_again_and_other_models_are_left_alone(source, tmp_path):
    first = ensure_folder(write_gguf(source, tmp_path / "m.gguf"))
    assert ensure_folder(tmp_path / "m.gguf") == first
    assert ensure_folder(write_gguf(source, tmp_path / "m.gguf", ["Q8_0"])) != first
    other = write_gguf(
        source, tmp_path / "o.gguf", change=lambda w: w.add_string("general.architecture", "llama")
    )
    assert not is_cohere_gguf(other)


def test_plan_takes_a_files_size_for_its_weights(source, tmp_path, capsys):
    file = write_gguf(source, tmp_path / "m.gguf", ["Q4_0"])
    run(["plan", str(file), "--json"])
    planned = json.loads(capsys.readouterr().out)["weight_bytes"]
    assert planned == pytest.approx(file.stat().st_size, rel=0.05)


def test_experts_are_read_under_either_spelling_of_their_architecture(tmp_path, monkeypatch):
    source = write_model(tmp_path / "source", MOE)
    usual = write_moe_gguf(source, tmp_path / "usual.gguf", "F16")
    writer = gguf.GGUFWriter
    monkeypatch.setattr(gguf, "GGUFWriter", lambda file, _: writer(file, "cohere2_moe"))
    other = write_moe_gguf(source, tmp_path / "other.gguf", "F16")
    assert b"cohere2_moe.block_count" in other.read_bytes()
    assert is_cohere_gguf(other)
    folders = [ensure_folder(file, with_tokenizer=False) for file in (usual, other)]
    assert len({(folder / "config.json").read_text() for folder in folders}) == 1
    assert len({tuple(name for name, _ in read_tensors(folder)) for folder in folders}) == 1


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda writer: writer.add_array("cohere2.swiglu_clamp_exp", [7.0] * 4), "swiglu_limit"),
        (lambda writer: writer.add_final_logit_softcapping(30.0), "final_logit_softcapping"),
        (lambda writer: writer.add_causal_attention(False), "is_causal"),
    ],
)
def test_header_that_asks_for_other_arithmetic_is_refused(source, tmp_path, write, message):
    with pytest.raises(CheckpointError, match=message):
        ensure_folder(write_gguf(source, tmp_path / "m.gguf", change=write))


def test_nobody_else_can_read_what_is_copied_from_the_file(source, tmp_path, own_cache):
    ensure_folder(write_gguf(source, tmp_path / "m.gguf"))
    assert not [path for path in (own_cache, *own_cache.rglob("*")) if path.stat().st_mode & 0o077]
