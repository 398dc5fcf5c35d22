"""Each row of the manifest, against the installed SGLang."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import sglang_cohere
from sglang_cohere.host import manifest
from support.host.manifest import GROUPS, HOOKS, PRIVATE_NAMES, inspect_every_hook
from support.host.resolving import in_fresh_process
from support.host.stock import targets_with_a_test

ROOT = Path(sglang_cohere.__file__).parent
SOURCES = sorted(ROOT.rglob("*.py"))
REGISTERED = [hook for hook in HOOKS if hook.kind != "wrap"]
# Private names of Python's own, PyTorch's and Starlette's.
NOT_SGLANGS = {
    "_C",
    "_asdict",
    "_exit",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_replace",
}


@pytest.fixture(scope="module")
def findings():
    return in_fresh_process(inspect_every_hook)


@pytest.mark.parametrize("hook", REGISTERED, ids=lambda hook: hook.function)
def test_target_has_the_signature_that_we_assume_and_runs_our_function(findings, hook):
    assert findings["signatures"][hook] is None
    assert findings["after"][hook] is None


def test_hook_that_nobody_has_asked_for_does_not_count_as_attached(findings):
    patches = [hook for hook in (*manifest.EVERY_LAUNCH, *manifest.LORA) if hook.kind != "wrap"]
    assert all(findings["before"][hook] for hook in patches)


def test_no_target_is_patched_at_two_moments_of_a_start():
    """SGLang patches a target once, and ignores the hooks that come for it later."""
    groups_of = {}
    for name, hooks in GROUPS.items():
        for hook in hooks:
            if hook.kind not in ("step", "override", "wrap") and hook not in manifest.SAFE_DEFAULTS:
                groups_of.setdefault(hook.path, set()).add(name)
    assert {path: names for path, names in groups_of.items() if len(names) > 1} == {}


def test_every_override_of_a_private_method_has_a_row(findings):
    rows = {hook.function for hook in HOOKS if hook.kind == "override"}
    assert findings["overrides"] == rows


def test_nothing_but_the_manifest_registers_a_hook():
    words = ("HookRegistry.register", "register_resolution_hook", "plugin_hook")
    users = {file.name for file in SOURCES if any(word in file.read_text() for word in words)}
    assert users == {"attaching.py", "failure.py"}


@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook.function)
def test_patch_says_why_it_exists_and_when_it_can_go(hook):
    """An override's class may speak for it."""
    module, _, name = hook.function.partition(":")
    file = ROOT / "host" / f"{module.replace('.', '/')}.py"
    nodes = {getattr(node, "name", ""): node for node in ast.parse(file.read_text()).body}
    assert re.search(
        r"Why:.+Remove when:.+", ast.get_docstring(nodes[name.partition(".")[0]]), re.S
    )


def test_each_hook_has_a_test_of_the_fault_that_it_mends():
    targets = {hook.target.split("(")[0] for hook in HOOKS if not hook.function.startswith("chat.")}
    assert targets == targets_with_a_test()


def test_private_names_in_the_manifest_are_those_that_we_use():
    files = [f for f in SOURCES if f.relative_to(ROOT).parts[0] in ("host", "layers", "models")]
    trees = [ast.parse(file.read_text()) for file in files]
    used = {name for tree in trees for name in _borrowed_names(tree)} - NOT_SGLANGS
    used -= {hook.path.rpartition(".")[2] for hook in HOOKS}
    # A subclass in another file may use what its base has.
    used -= {"_mlp_width"}
    assert used == {name for names in PRIVATE_NAMES.values() for name in names}


@pytest.mark.parametrize("module", PRIVATE_NAMES)
def test_sglang_still_defines_the_private_names_that_we_use(module):
    srt = Path(importlib.util.find_spec("sglang").origin).parent / "srt"
    tree = ast.parse((srt / f"{module.replace('.', '/')}.py").read_text())
    assert set(PRIVATE_NAMES[module]) <= _defined_names(tree)


def _borrowed_names(tree):
    names = {getattr(node, "attr", None) or getattr(node, "name", "") for node in ast.walk(tree)}
    private = {name for name in names if re.match("_[a-zA-Z]", name or "")}
    return private - _defined_names(tree)


def _defined_names(tree):
    """Functions, classes and variables, and the attributes that are set on `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names
