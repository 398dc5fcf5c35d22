"""Our environment variables are declared once, and the manual lists them all."""

import ast
import re
from pathlib import Path

import pytest

from sglang_cohere import settings

MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"
DECLARED = [value for value in vars(settings).values() if isinstance(value, settings.Variable)]
SWITCHES = [variable for variable in DECLARED if isinstance(variable, settings.Switch)]


def documented_defaults():
    section = MANUAL.read_text().partition("\n## Environment variables\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))


def test_manual_lists_exactly_the_declared_variables():
    assert sorted(documented_defaults()) == sorted(variable.name for variable in DECLARED)


def test_no_other_module_spells_a_variables_name():
    declaring = Path(settings.__file__)
    places = [
        f"{file.relative_to(declaring.parent)}:{node.lineno}"
        for file in declaring.parent.rglob("*.py")
        if file != declaring
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and "SGLANG_COHERE_" in str(node.value)
    ]
    assert places == []


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda switch: switch.name)
def test_switch_that_is_unset_or_empty_has_the_manuals_default(monkeypatch, switch):
    expected = {"`0`": False, "`1`": True}[documented_defaults()[switch.name]]
    monkeypatch.setenv(switch.name, "")
    assert switch.is_on() == expected
    monkeypatch.delenv(switch.name)
    assert (switch.is_on(), switch.text()) == (expected, "")


@pytest.mark.parametrize("switch", [settings.FORK, settings.TRUST_CONTROL_TOKENS])
def test_switch_takes_only_zero_and_one(monkeypatch, switch):
    for value, expected in (("0", False), ("1", True)):
        monkeypatch.setenv(switch.name, value)
        assert switch.is_on() == expected
    monkeypatch.setenv(switch.name, "off")
    with pytest.raises(ValueError, match=f"{switch.name} is 'off'"):
        switch.is_on()
