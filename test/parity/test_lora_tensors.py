"""Each tensor of an adapter is applied, or the adapter is refused."""

import base64
import json
import pickle
import shutil

import pytest
from safetensors.torch import load_file, save_file

from sglang_cohere.evals.checkpoint import read_tensors
from sglang_cohere.evals.client import RequestError
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.evals.reference import Reference
from sglang_cohere.weights.names import EMBEDDING, HEAD
from support.checkpoints.exported import make_adapters
from support.checkpoints.gguf_models import write_gguf
from support.models import BLOCKY, write_model
from support.parity import ask, assert_parity, prompt
from support.servers import lora_flags, serving

PREFIX = "base_model.model."
STAGES = 2
either_way = pytest.mark.parametrize("way", ["folder", "tensors"])


@pytest.fixture
def try_adapter(tmp_path):
    """Loads a changed copy of one of PEFT's adapters, and returns its replies."""

    def try_adapter(served, name, more=(), way="folder", **settings):
        folder = shutil.copytree(served.path / name, tmp_path / "own", dirs_exist_ok=True)
        config = json.loads((folder / "adapter_config.json").read_text()) | settings
        tensors = load_file(served.path / name / "adapter_model.safetensors")
        tensors |= {PREFIX + own: tensor.clone() for own, tensor in dict(more).items()}
        if way == "folder":
            (folder / "adapter_config.json").write_text(json.dumps(config))
            save_file(tensors, folder / "adapter_model.safetensors")
            served.server.post("/load_lora_adapter", {"lora_name": "own", "lora_path": str(folder)})
        else:
            body = {"lora_name": "own", "config_dict": config}
            payload = base64.b64encode(pickle.dumps(tensors)).decode()
            body["serialized_named_tensors"] = [payload] * STAGES
            served.server.post("/load_lora_adapter_from_tensors", body)
        replies = ask(served.server, [prompt(11)], 2, lora_path=["own"])
        served.server.post("/unload_lora_adapter", {"lora_name": "own"})
        return replies

    return try_adapter


def table(path):
    return dict(read_tensors(path))[EMBEDDING].clone()


def with_new_row(path):
    changed = table(path)
    changed[7] = changed[8]
    return changed


@either_way
def test_head_that_peft_ties_to_the_embedding_is_applied(staged, try_adapter, way):
    settings = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}
    replies = try_adapter(staged, "everything", way=way, **settings)
    assert_parity(staged, replies, Reference(staged.path / "everything-merged"))


@either_way
def test_unchanged_tables_may_lie_beside_an_adapter(staged, try_adapter, way):
    tables = dict.fromkeys((EMBEDDING, HEAD), table(staged.path))
    replies = try_adapter(staged, "halves", tables, way)
    assert_parity(staged, replies, Reference(staged.path / "halves-merged"))


@either_way
@pytest.mark.parametrize(
    ("adapter", "name"),
    [
        ("everything", "model.embed_tokens.base_layer.weight"),
        ("head", "lm_head.base_layer.weight"),
        ("halves", EMBEDDING),
        ("halves", HEAD),
    ],
)
def test_changed_table_gets_a_400(staged, try_adapter, adapter, name, way):
    with pytest.raises(RequestError, match=f"400.*{name} differs.*token 7.*Merge"):
        try_adapter(staged, adapter, {name: with_new_row(staged.path)}, way)


@either_way
def test_other_trained_tensor_gets_a_400(staged, try_adapter, way):
    with pytest.raises(RequestError, match=r"400.*model\.norm\.weight.*no place"):
        try_adapter(staged, "halves", {"model.norm.weight": table(staged.path)[0]}, way)


@either_way
def test_adapter_over_changed_base_weights_gets_a_400(staged, try_adapter, way):
    with pytest.raises(RequestError, match=r"400.*pissa.*path_initial_model"):
        try_adapter(staged, "halves", way=way, init_lora_weights="pissa")


@pytest.mark.slow
def test_saved_table_is_compared_with_the_one_that_an_update_brought(tmp_path, try_adapter):
    first = make_adapters(write_model(tmp_path / "first", SMALL))
    changed = {EMBEDDING: with_new_row(first)}
    second = write_model(tmp_path / "second", SMALL, lambda tensors: tensors.update(changed))
    with serving(first, "float32", *lora_flags(first), "--quantization", "int8") as served:
        payload = base64.b64encode(pickle.dumps(list(changed.items()))).decode()
        served.server.post("/begin_weight_update", {})
        served.server.post("/update_weights_from_tensor", {"serialized_named_tensors": [payload]})
        served.server.post("/end_weight_update", {})
        with pytest.raises(RequestError, match=r"400.*no checkpoint.*save_embedding_layers"):
            try_adapter(served, "everything")
        served.server.post("/update_weights_from_disk", {"model_path": str(second)})
        with pytest.raises(RequestError, match=r"400.*token 7"):
            try_adapter(served, "everything")
        assert try_adapter(served, "halves", changed)


@pytest.mark.slow
def test_saved_table_is_compared_with_a_gguf_files_within_its_rounding(tmp_path, try_adapter):
    source = make_adapters(write_model(tmp_path / "source", BLOCKY))
    file = write_gguf(source, tmp_path / "model.gguf", ["Q4_0"])
    with serving(file, "bfloat16", *lora_flags(source)) as served:
        served.path = source
        assert try_adapter(served, "halves", {EMBEDDING: table(source)})
        with pytest.raises(RequestError, match=r"400.*token 7"):
            try_adapter(served, "halves", {EMBEDDING: with_new_row(source)})
