import json

import pytest
import torch
from safetensors.torch import save_file

from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.spec import parse_spec
from sglang_cohere.weights.lora.adapters import (
    AdapterError,
    adapter_folder,
    complete,
    read_adapter_config,
    scaling_of,
    with_listed_targets,
)
from sglang_cohere.weights.lora.saved_tables import check_saved_tables
from sglang_cohere.weights.names import EMBEDDING, HEAD

CONFIG = {"r": 4, "lora_alpha": 8, "target_modules": ["v_proj"], "author": "Zoë"}
LAYER = "base_model.model.model.layers.1"
A, B = (f"{LAYER}.self_attn.v_proj.lora_{factor}.weight" for factor in "AB")


def completed(**changes):
    tensors = {A: torch.ones(4, 108), B: torch.ones(48, 4), **changes}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    complete(tensors, parse_spec(SMALL), rank=4)
    return tensors


def test_parts_of_a_merged_layer_that_are_left_out_become_zeros():
    tensors = completed()
    assert len(tensors) == 6
    assert torch.equal(tensors[B.replace("v_proj", "q_proj")], torch.zeros(144, 4))
    assert tensors[A].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({B: None}, f"lacks {B}"),
        ({A: torch.ones(4, 100)}, r"shape \(4, 100\).*\(4, 108\)"),
        ({f"{LAYER}.input_layernorm.weight": torch.ones(108)}, "input_layernorm.* no place"),
        ({f"{LAYER}.mlp.fc1.lora_A.weight": torch.ones(4, 108)}, "fc1.* no place"),
    ],
)
def test_tensor_that_does_not_fit_is_named(changes, message):
    with pytest.raises(AdapterError, match=message):
        completed(**changes)


def test_whole_modules_saved_beside_an_adapter_are_refused():
    with pytest.raises(AdapterError, match="modules_to_save"):
        with_listed_targets(CONFIG | {"modules_to_save": ["lm_head"]}, [A, B])


@pytest.mark.parametrize("key", ["use_dora", "use_qalora", "kasa_config", "arrow_config"])
def test_variant_of_lora_is_refused_by_name(key):
    with pytest.raises(AdapterError, match=f"sets {key}"):
        with_listed_targets(CONFIG | {key: True}, [A, f"{LAYER}.lora_magnitude_vector"])


@pytest.mark.parametrize(
    "method", ["pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "newer"]
)
def test_initialisation_that_changes_the_base_weights_is_refused(method):
    with pytest.raises(AdapterError, match=f"'{method}'.*path_initial_model_for_weight_conversion"):
        with_listed_targets(CONFIG | {"init_lora_weights": method}, [A, B])


@pytest.mark.parametrize("method", [True, False, "Gaussian", "eva", "orthogonal", "mica", "nora"])
def test_initialisation_of_the_factors_alone_is_accepted(method):
    assert scaling_of(with_listed_targets(CONFIG | {"init_lora_weights": method}, [A, B])) == 2


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "model.norm.weight",
        "model.layers.0.mlp.up_proj.base_layer.weight",
        "model.embed_tokens.token_adapter.trainable_tokens_delta",
        "model.multi_modal_projector.linear_1.lora_A.weight",
        "model.vision_tower.encoder.layers.26.self_attn.v_proj.lora_A.weight",
    ],
)
def test_tensor_that_would_not_be_applied_is_refused(name):
    with pytest.raises(AdapterError, match=f"{name}, for which this model has no place"):
        with_listed_targets(CONFIG, [A, B, f"base_model.model.{name}"])


def test_saved_table_may_be_rounded_or_shortened_but_not_trained_or_longer():
    tables = {name: torch.randn(2100, 108).half() for name in (EMBEDDING, HEAD)}
    spec = parse_spec({**SMALL, "tie_word_embeddings": False})

    def check(head):
        check_saved_tables({f"base_model.model.{HEAD}": head}, tables.items(), spec, None)

    head = tables[HEAD].clone()
    check(head.bfloat16())
    check(head[:1500])
    with pytest.raises(AdapterError, match="in its shape"):
        check(torch.cat([head, head[:1]]))
    head[2050] *= 1.01
    with pytest.raises(AdapterError, match="token 2050,"):
        check(head)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(CONFIG, indent="\t").replace("\n", "\r\n")
    (tmp_path / "adapter_config.json").write_bytes(text.encode(encoding))
    save_file({A: torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    assert read_adapter_config(tmp_path) == CONFIG


@pytest.mark.parametrize("key", ["r", "lora_alpha", "use_rslora"])
def test_quoted_value_is_refused_by_name(tmp_path, key):
    (tmp_path / "adapter_config.json").write_text(json.dumps({**CONFIG, key: "4"}))
    with pytest.raises(AdapterError, match=f"sets {key} to '4'"):
        read_adapter_config(tmp_path)


@pytest.mark.parametrize("targets", [r".*\.1\.self_attn\.(v|x)_proj", "all-linear"])
@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_pattern_of_targets_becomes_the_modules_that_it_matched(tmp_path, targets, save, suffix):
    (tmp_path / "adapter_config.json").write_text(json.dumps({**CONFIG, "target_modules": targets}))
    with pytest.raises(AdapterError, match=r"lacks adapter_model\.safetensors"):
        read_adapter_config(tmp_path)
    names = [A, B, "base_model.model.lm_head.base_layer.weight"]
    save({name: torch.ones(1) for name in names}, tmp_path / f"adapter_model.{suffix}")
    assert read_adapter_config(tmp_path) == CONFIG


def test_pattern_that_also_matched_the_projector_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({**CONFIG, "target_modules": ".*"}))
    names = [A, "base_model.model.model.multi_modal_projector.linear_1.lora_A.weight"]
    save_file({name: torch.ones(1) for name in names}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match=r"linear_1.* no place"):
        read_adapter_config(tmp_path)


@pytest.mark.parametrize("path", [".", "tuned.gguf", "tuned", "owner/name/tuned.GGUF"])
def test_gguf_adapter_is_refused_however_it_is_named(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for name in ("tuned.gguf", "tuned"):
        (tmp_path / name).write_bytes(b"GGUF")
    with pytest.raises(AdapterError, match="Only PEFT adapters load"):
        adapter_folder(path)


def test_repository_of_gguf_adapters_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))
    with pytest.raises(AdapterError, match="Only PEFT adapters load"):
        adapter_folder("owner/tuned-GGUF")
