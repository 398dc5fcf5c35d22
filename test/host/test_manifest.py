"""Each row of the manifest, against the installed SGLang."""

import ast
from pathlib import Path

import pytest

import sglang_cohere
from sglang_cohere.host import attaching
from sglang_cohere.host.manifest import MANIFEST, Need, hooks_for
from support.host.manifest import inspect_every_hook
from support.host.resolving import in_fresh_process

HOOKS = list(dict.fromkeys(hooks_for(*Need)))
SOURCES = sorted(Path(sglang_cohere.__file__).parent.rglob("*.py"))


@pytest.fixture(scope="module")
def findings():
    return in_fresh_process(inspect_every_hook)


@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook.function)
def test_target_has_the_signature_that_we_assume_and_runs_our_function(findings, hook):
    assert findings["signatures"][hook] is None
    assert findings["after"][hook] is None


def test_hook_that_nobody_has_asked_for_does_not_count_as_attached(findings):
    patches = [hook for hook in hooks_for(Need.EVERY_LAUNCH, Need.LORA) if hook.kind != "override"]
    assert all(findings["before"][hook] for hook in patches)


def test_no_target_is_patched_at_two_moments_of_a_start():
    """SGLang patches a target once, and ignores the hooks that come for it later."""
    first_needs = {}
    for need, hooks in MANIFEST.items():
        # A hook that two needs share is registered once.
        patches = [hook for hook in hooks if hook.kind not in ("step", "override")]
        for hook in patches:
            earlier_need, earlier = first_needs.setdefault(hook.path, (need, hook))
            assert earlier_need is need or earlier == hook, hook.path


def test_every_override_of_a_private_method_has_a_row(findings):
    rows = {hook.function for hook in HOOKS if hook.kind == "override"}
    assert findings["overrides"] == rows


def test_nothing_but_the_manifest_registers_a_hook():
    words = ("HookRegistry.register", "register_resolution_hook", "plugin_hook")
    users = {file.name for file in SOURCES if any(word in file.read_text() for word in words)}
    assert users == {"attaching.py", "failure.py"}


@pytest.mark.parametrize(
    "hook", [hook for hooks in MANIFEST.values() for hook in hooks], ids=lambda hook: hook.function
)
def test_patch_says_why_it_exists_and_when_it_can_go(hook):
    module, _, name = hook.function.partition(":")
    file = Path(attaching.__file__).parent / f"{module.replace('.', '/')}.py"
    nodes = {getattr(node, "name", ""): node for node in ast.parse(file.read_text()).body}
    node = nodes[name.partition(".")[0]]
    if isinstance(node, ast.FunctionDef):
        assert "Why: " in ast.get_docstring(node)
        assert "Remove when: " in ast.get_docstring(node)
