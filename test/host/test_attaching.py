"""Whatever keeps a hook from attaching stops a Cohere model, and no other."""

import functools
import subprocess
import sys

import pytest

from sglang_cohere import plugin
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.host.cpu.manifest import PLATFORM
from sglang_cohere.host.manifest import EVERY_LAUNCH, MODEL
from support.host import sabotage
from support.host.resolving import in_fresh_process, resolve, resolve_and_pickle
from support.models import write_config

HOOKS = (*EVERY_LAUNCH, *PLATFORM)
TARGETS = sorted({hook.path for hook in HOOKS if hook.kind not in ("step", "wrap")})
CHOOSE_MODEL = "sglang.srt.model_loader.utils.get_model_architecture"
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "layer_switch": 2}
attach_beside = functools.partial(in_fresh_process, sabotage.attach_beside_another_plugin)
resolve_on = functools.partial(in_fresh_process, sabotage.resolve_on)


def test_cpu_platform_brings_its_device_and_backend(tmp_path):
    resolved = resolve(write_config(tmp_path, SMALL))
    assert (resolved["device"], resolved["backend"]) == ("cpu", "cohere_cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_hook_that_cannot_attach_stops_a_cohere_model(tmp_path, target):
    with pytest.raises(RuntimeError, match=f"could not attach.*{target}.*sglang>=1.0.1,<1.1"):
        resolve(write_config(tmp_path, SMALL), removed=target)


@pytest.mark.parametrize("version", ["0.5.23", "1.0.0", "1.1.0rc1", "2.0"])
def test_sglang_outside_the_range_stops_a_cohere_model_only(tmp_path, version):
    with pytest.raises(RuntimeError, match=f"not support SGLang {version}.*sglang>=1.0.1,<1.1"):
        resolve_on(version, str(write_config(tmp_path, SMALL)))
    assert resolve_on(version, str(write_config(tmp_path, LLAMA))) == LLAMA["architectures"]


@pytest.mark.parametrize("version", ["1.0.1.post1", "1.0.2.dev3+g1a2b3c4"])
def test_later_build_within_the_range_starts(tmp_path, version):
    assert resolve_on(version, str(write_config(tmp_path, SMALL))) == SMALL["architectures"]


def test_other_models_are_untouched_even_when_a_hook_cannot_attach(tmp_path):
    path = write_config(tmp_path, LLAMA)
    stock = resolve(path, plugin=False)["config"]
    assert resolve(path)["config"] == resolve(path, removed=CHOOSE_MODEL)["config"] == stock


def test_coheres_speech_model_is_left_to_sglang(tmp_path):
    config = {"architectures": ["CohereAsrForConditionalGeneration"], "model_type": "cohere_asr"}
    path = write_config(tmp_path, config)
    stock = resolve(path, plugin=False)["config"]
    assert resolve(path)["config"] == resolve(path, removed=CHOOSE_MODEL)["config"] == stock


@pytest.mark.parametrize("loads_plugins", [True, False], ids=["launcher", "offline benchmark"])
@pytest.mark.parametrize("fault", sabotage.FAULTS)
def test_plugin_that_cannot_load_stops_a_cohere_model_only(tmp_path, fault, loads_plugins):
    def start(config):
        path = str(write_config(tmp_path, config))
        return in_fresh_process(sabotage.resolve_after, fault, path, loads_plugins)

    with pytest.raises(RuntimeError, match=r"sglang-cohere could not .*sabotaged"):
        start(SMALL)
    assert start(LLAMA) == ["LlamaForCausalLM"]


@pytest.mark.parametrize("fault", sabotage.FAULTS)
def test_scheduler_in_which_the_plugin_cannot_load_refuses_a_cohere_model(tmp_path, fault):
    _, pickled = in_fresh_process(resolve_and_pickle, str(write_config(tmp_path, SMALL)))
    with pytest.raises(RuntimeError, match=r"could not attach|sabotaged"):
        in_fresh_process(sabotage.receive_after, fault, pickled)


def test_sglang_without_steps_stops_every_model_if_the_plugin_cannot_load():
    with pytest.raises(SystemExit, match=r"cannot work with this SGLang.*sabotaged"):
        in_fresh_process(sabotage.register_without_steps)


def test_late_hook_on_a_target_that_another_plugin_has_patched_stops_the_start():
    with pytest.raises(RuntimeError, match=r"prepare_for_extend \(.*another plugin"):
        attach_beside(MODEL, "after", "prepare_for_extend")


def test_another_plugin_may_wrap_a_target_that_we_hook_at_launch():
    assert attach_beside(EVERY_LAUNCH, "around", "get_model_architecture")


def test_another_plugins_replacement_of_our_replacement_stops_the_start():
    with pytest.raises(RuntimeError, match=r"init_threads_binding \(.*another plugin"):
        attach_beside(PLATFORM, "replace", "init_threads_binding")


def test_entry_point_imports_nothing_heavy():
    code = "import sys, sglang_cohere.plugin\n"
    code += "print({'torch', 'sglang', 'packaging'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_platform_stays_out_beside_an_accelerator_or_the_stock_cpu_engine(monkeypatch):
    # SGLang chooses once a process, and later tests must not get the pretended machine.
    from sglang.srt.platforms import current_platform  # noqa: F401

    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    assert plugin.choose_platform() is None
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    assert plugin.choose_platform().endswith("CpuPlatform")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert plugin.choose_platform() is None
