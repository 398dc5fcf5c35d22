"""How SGLang and transformers read a checkpoint's config and files."""

import pytest

from support.host.stock import mended_at
from support.host.stock_engine import TINY, flags_of, resolved
from support.models import without, write_config, write_model

_CONFIG = "configs.model_config.ModelConfig"
_LOADER = "model_loader.loader.DefaultModelLoader"


def model_config(folder, config, **options):
    from sglang.srt.configs.model_config import ModelConfig

    return ModelConfig(str(write_config(folder, config)), **options)


@mended_at("handle_model_source_paths")
def test_error_does_not_say_where_a_config_is_broken(tmp_path):
    (tmp_path / "config.json").write_text('{\n"architectures": ["Cohere2ForCausalLM"],\n}')
    with pytest.raises(OSError, match="not a valid JSON") as error:
        resolved(tmp_path)
    assert "line 3" not in str(error.value)


@mended_at("handle_model_source_paths")
def test_stop_tokens_of_a_broken_generation_config_are_dropped_without_an_error(tmp_path):
    for name, text in (("whole", '{"eos_token_id": 77}'), ("broken", '{"eos_token_id": 77,}')):
        (write_config(tmp_path / name, TINY) / "generation_config.json").write_text(text)
    assert 77 in model_config(tmp_path / "whole", TINY).hf_eos_token_id
    assert 77 not in model_config(tmp_path / "broken", TINY).hf_eos_token_id


@mended_at("handle_model_source_paths", f"{_LOADER}._get_weights_iterator")
def test_cohere_config_is_not_read_from_a_gguf_file(tmp_path):
    from support.checkpoints.gguf_models import write_gguf

    source = write_model(tmp_path / "source", TINY)
    file = write_gguf(source, tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="cohere2 is not supported"):
        resolved(source, model_path=str(file))


@mended_at("handle_model_source_paths")
def test_only_the_named_part_of_a_split_gguf_file_is_fetched():
    import huggingface_hub
    from sglang.srt.hf_transformers.common import resolve_hf_gguf_reference

    fetched = []
    huggingface_hub.hf_hub_download = lambda _, name, **__: fetched.append(name)
    resolve_hf_gguf_reference("some/model/weights-00001-of-00002.gguf")
    assert fetched == ["weights-00001-of-00002.gguf"]


@mended_at("hf_transformers.common.get_hf_text_config")
def test_empty_text_config_stops_the_start(tmp_path):
    with pytest.raises(AssertionError) as error:
        model_config(tmp_path, {**TINY, "text_config": {}})
    assert error.traceback[-1].name == "get_hf_text_config"


@mended_at(f"{_CONFIG}._derive_context_length")
def test_layer_switch_is_ignored(tmp_path):
    config = {**without(TINY, "sliding_window_pattern"), "num_hidden_layers": 4, "layer_switch": 2}
    kinds = model_config(tmp_path, config).hf_config.layer_types
    assert kinds == ["sliding_attention"] * 3 + ["full_attention"]


@mended_at(f"{_CONFIG}._derive_context_length")
def test_context_above_the_stated_positions_is_refused(tmp_path):
    with pytest.raises(ValueError, match="greater than the derived context_length"):
        model_config(tmp_path, TINY, context_length=2 * TINY["max_position_embeddings"])


@mended_at(f"{_CONFIG}._verify_quantization")
def test_quantization_method_of_a_models_own_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Unknown quantization method"):
        model_config(tmp_path, TINY, quantization="int5")


@mended_at(f"{_CONFIG}._verify_quantization")
def test_mlx_checkpoint_is_refused(tmp_path):
    settings = {"group_size": 64, "bits": 4}
    with pytest.raises(ValueError, match="Unknown quantization method"):
        model_config(tmp_path, {**TINY, "quantization": settings, "quantization_config": settings})


@mended_at("handle_other_validations")
def test_bitsandbytes_checkpoint_does_not_get_its_loader(tmp_path):
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    write_config(tmp_path, {**TINY, "quantization_config": settings})
    config = model_config_of(resolved(tmp_path))
    loader = get_model_loader(LoadConfig(flags_of(tmp_path).load_format), config)
    assert config.quantization == "bitsandbytes"
    assert type(loader) is DefaultModelLoader
