import subprocess
import sys

import pytest
import sglang  # noqa: F401 (It loads our platform, which must not be half imported then.)

from sglang_cohere import plugin
from sglang_cohere.evals.random_model import SMALL
from sglang_cohere.host.cpu import platform
from sglang_cohere.host.launch import registry
from support.models import write_config
from support.resolving import resolve

HOOKS = [*plugin.hooks_for_every_launch(), *platform.HOOKS]
TARGETS = sorted({hook.target for hook in HOOKS if hook.kind != "step"})
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "layer_switch": 2}


def test_every_hook_is_applied(tmp_path):
    resolved = resolve(write_config(tmp_path, SMALL))
    assert resolved["applied"] >= set(TARGETS)
    assert not resolved["unapplied"]
    assert (resolved["device"], resolved["backend"]) == ("cpu", "cohere_cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_hook_that_cannot_attach_stops_a_cohere_model(tmp_path, target):
    with pytest.raises(RuntimeError, match=f"could not attach.*{target}.*sglang>=0.5.23,<1.1"):
        resolve(write_config(tmp_path, SMALL), removed=target)


def test_other_models_are_untouched_even_when_a_hook_cannot_attach(tmp_path):
    path = write_config(tmp_path, LLAMA)
    stock = resolve(path, plugin=False)["config"]
    assert (
        resolve(path)["config"]
        == resolve(path, removed=registry.HOOKS[0].target)["config"]
        == stock
    )


def test_entry_point_imports_nothing_heavy():
    code = "import sys, sglang_cohere.plugin; print({'torch', 'sglang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_platform_stays_out_beside_an_accelerator_or_the_stock_cpu_engine(monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    assert plugin.choose_platform() is None
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    assert plugin.choose_platform().endswith("CpuPlatform")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert plugin.choose_platform() is None
