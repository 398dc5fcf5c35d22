"""How SGLang finds a plugin, a model's class and its image processor."""

from types import SimpleNamespace

from support.host.stock import mended_at
from support.host.stock_engine import resolved


@mended_at("handle_hardware_runtime_validation")
def test_resolving_and_publishing_flags_loads_no_plugin(tmp_path):
    from sglang.srt import plugins
    from sglang.srt.runtime_context import publish

    loaded = []
    entry = SimpleNamespace(name="none", value="", dist=None, load=lambda: lambda: loaded.append(1))
    plugins.entry_points = lambda group: [entry]
    publish(resolved(tmp_path), role="scheduler")
    assert not loaded
    plugins.load_plugins()
    assert loaded


@mended_at("model_loader.utils.get_model_architecture")
def test_sglangs_own_class_would_serve(tmp_path):
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.model_loader.utils import get_model_architecture

    model, _ = get_model_architecture(model_config_of(resolved(tmp_path)))
    assert model.__module__ == "sglang.srt.models.commandr"


@mended_at("managers.multimodal_processor.get_mm_processor_cls")
def test_aya_vision_has_no_image_processor(tmp_path):
    from sglang.srt.managers.multimodal_processor import get_mm_processor_cls, import_processors
    from sglang.srt.runtime_context import publish

    def processor_of(architecture):
        return get_mm_processor_cls(SimpleNamespace(architectures=[architecture]))

    publish(resolved(tmp_path), role="tokenizer")
    import_processors("sglang.srt.multimodal.processors")
    assert processor_of("Cohere2VisionForConditionalGeneration")
    assert not processor_of("AyaVisionForConditionalGeneration")
