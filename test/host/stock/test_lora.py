"""LoRA adapters, on SGLang's backend for PyTorch."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from support.host.stock import mended_at
from support.host.stock_engine import (
    TINY,
    Engine,
    SchedulerStoppedError,
    llama,
)
from support.models import without

_READ_CONFIG = "lora.lora_config.LoRAConfig.get_lora_config"
_FROM_TENSORS = "lora.lora_manager.LoRAManager.load_lora_adapter_from_tensors"
_NORMALIZE = "lora.lora.LoRAAdapter._normalize_weights"
_RANK = 4
_WIDTH = TINY["hidden_size"]
_FLAGS = {"enable_lora": True, "max_lora_rank": _RANK, "lora_backend": "torch_native"}
_FLAGS |= {"lora_target_modules": ["qkv_proj", "o_proj"], "dtype": "float32"}
_CONFIG = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 8, "target_modules": ["o_proj"]}


class WithoutPinning(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0].clone()
        return function(*args, **without(kwargs or {}, "pin_memory"))


def lora_engine(folder, **flags):
    WithoutPinning().__enter__()
    return Engine(folder / "model", **_FLAGS | flags)


def pair(module, inputs=_WIDTH, outputs=_WIDTH, rank=_RANK):
    name = f"base_model.model.{module}"
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"{name}.lora_{side}.weight": torch.rand(shape) for side, shape in shapes.items()}


def attention_pair(name, **sizes):
    return pair(f"model.layers.0.self_attn.{name}", **sizes)


def write_adapter(folder, tensors, encoding="utf-8", **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(_CONFIG | config), encoding)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def load(engine, folder):
    body = {"lora_name": folder.name, "lora_path": str(folder)}
    return engine.administer("/load_lora_adapter", body)


def load_tensors(engine, tensors, **config):
    from sglang.srt.lora.lora_registry import LoRARef

    manager = engine.runner.lora_manager
    reference = LoRARef(lora_name="sent", lora_path="sent", pinned=False)
    result = manager.load_lora_adapter_from_tensors(reference, tensors, _CONFIG | config)
    return result, manager.loras.get(reference.lora_id)


@mended_at("lora.utils.auto_detect_lora_target_modules")
def test_all_targets_include_layers_that_the_model_does_not_list(tmp_path):
    from sglang.srt.lora.utils import auto_detect_lora_target_modules

    model = Engine(tmp_path).runner.model
    model.supported_lora_modules = ["qkv_proj", "o_proj"]
    assert "down_proj" in auto_detect_lora_target_modules(model)


@mended_at(_READ_CONFIG)
def test_config_with_a_byte_order_mark_is_not_read(tmp_path):
    from sglang.srt.lora.lora_config import LoRAConfig

    with pytest.raises(json.JSONDecodeError, match="BOM"):
        LoRAConfig(str(write_adapter(tmp_path / "marked", {}, "utf-8-sig")))


@mended_at(_READ_CONFIG)
def test_any_rank_and_alpha_are_taken(tmp_path):
    from sglang.srt.lora.lora_config import LoRAConfig

    config = LoRAConfig(str(write_adapter(tmp_path / "odd", {}, r=-1, lora_alpha="many")))
    assert (config.r, config.lora_alpha) == (-1, "many")


@mended_at(_READ_CONFIG)
def test_gguf_file_is_taken_for_an_id_on_the_hub(tmp_path):
    from huggingface_hub.errors import HFValidationError
    from sglang.srt.lora.lora_config import LoRAConfig

    (tmp_path / "adapter.gguf").write_bytes(b"GGUF")
    with pytest.raises(HFValidationError):
        LoRAConfig(str(tmp_path / "adapter.gguf"))


@mended_at(_READ_CONFIG, _FROM_TENSORS)
def test_pattern_in_target_modules_is_refused(tmp_path):
    engine = lora_engine(tmp_path)
    tensors = attention_pair("o_proj")
    reply = load(engine, write_adapter(tmp_path / "saved", tensors, target_modules=".*o_proj"))
    assert "Only 'all' or 'all-linear'" in reply.text
    result, _ = load_tensors(engine, tensors, target_modules=".*o_proj")
    assert "Only 'all' or 'all-linear'" in result.error_message


@mended_at(_READ_CONFIG, _FROM_TENSORS)
def test_tensor_that_target_modules_does_not_list_is_skipped(tmp_path):
    tensors = attention_pair("o_proj") | pair("model.embed_tokens", inputs=TINY["vocab_size"])
    result, adapter = load_tensors(lora_engine(tmp_path, lora_target_modules=["all"]), tensors)
    assert result.success
    assert not adapter.embedding_layers


@mended_at(_NORMALIZE)
def test_tensor_of_the_wrong_shape_stops_the_scheduler_at_the_first_request(tmp_path):
    engine = lora_engine(tmp_path)
    folder = write_adapter(tmp_path / "narrow", attention_pair("o_proj", inputs=5))
    assert load(engine, folder).is_success
    with pytest.raises(SchedulerStoppedError, match="does not match weight shape"):
        engine.generate(lora_path="narrow")


@mended_at(_NORMALIZE)
def test_adapter_of_v_without_q_is_accepted_and_changes_nothing(tmp_path):
    def scores(adapter):
        reply = engine.generate(lora_path=adapter, return_logprob=True)
        return reply.json()["meta_info"]["output_token_logprobs"]

    engine = lora_engine(tmp_path, disable_radix_cache=True)
    v_alone = attention_pair("v_proj", outputs=TINY["head_dim"])
    for name, tensors in {"v": v_alone, "q_and_v": v_alone | attention_pair("q_proj")}.items():
        folder = write_adapter(tmp_path / name, tensors, target_modules=["q_proj", "v_proj"])
        assert load(engine, folder).is_success
    assert scores("v") == scores(None) != scores("q_and_v")


@mended_at(_NORMALIZE)
def test_rslora_and_the_alphas_of_single_modules_are_ignored(tmp_path):
    config = {"use_rslora": True, "alpha_pattern": {"o_proj": 64}}
    tensors = attention_pair("o_proj")
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    result, adapter = load_tensors(lora_engine(tmp_path), copies, **config)
    assert result.success
    assert adapter.scaling == _CONFIG["lora_alpha"] / _RANK
    assert all(adapter.layers[0].weights[name].equal(tensor) for name, tensor in tensors.items())


@mended_at("lora.layers.ParallelLMHeadWithLoRA.forward")
def test_wrapped_head_multiplies_without_its_quantisation_method(tmp_path):
    llama(tmp_path / "model")
    head = lora_engine(tmp_path, lora_target_modules=["lm_head"]).runner.model.lm_head
    head.base_layer.quant_method = SimpleNamespace(
        apply=lambda *_, **__: pytest.fail("It is used.")
    )
    x = torch.ones(1, head.embed_dim)
    assert head(x).equal(x @ head.weight.T)


@mended_at("managers.scheduler.Scheduler._run_lora_update")
def test_refusal_of_an_adapter_stops_a_later_pipeline_stage(tmp_path):
    engine = lora_engine(tmp_path)
    folder = write_adapter(tmp_path / "wide", attention_pair("o_proj", rank=64), r=64)
    assert load(engine, folder).status_code == 400
    type(engine.scheduler.pp_group).is_first_rank = False
    with pytest.raises(SchedulerStoppedError, match="failed on a later PP stage"):
        load(engine, folder)


@mended_at("lora.lora_manager.LoRAManager.__init__")
def test_backend_for_pytorch_needs_pinned_memory(tmp_path):
    with pytest.raises(RuntimeError, match=r"pin|NVIDIA"):
        Engine(tmp_path, **_FLAGS)
