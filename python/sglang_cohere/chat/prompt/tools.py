"""A tool as each generation's template wants it described."""

import json
from typing import Any

from sglang_cohere.chat.conversation import Tool
from sglang_cohere.chat.markers import Generation
from sglang_cohere.chat.prompt.templates import Template

PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
PYTHON_TYPES["null"] = "None"
# These keys of a schema tell the model nothing that the function's signature does not.
_SAID_BY_SIGNATURE = {"type", "description", "title"}
_SAID_OF_FUNCTION = {
    *_SAID_BY_SIGNATURE,
    "properties",
    "required",
    "additionalProperties",
    "$schema",
}


def described_tool(tool: Tool, template: Template, generation: Generation) -> dict[str, Any]:
    if template.takes_old_tools:
        return _as_python_function(tool)
    parameters = tool.parameters
    if generation == Generation.COMMAND_R:
        # Its templates fail on a parameter with no description.
        properties = {k: {"description": "", **own} for k, own in _properties(tool).items()}
        required = parameters.get("required") or []
        parameters = {**parameters, "required": required, "properties": properties}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _as_python_function(tool: Tool) -> dict[str, Any]:
    """Command R's own conversion fails on nested schemas, and drops what a type cannot say."""
    required = tool.parameters.get("required") or []
    definitions = {
        name: {
            "description": _with_rest(own.get("description"), own, _SAID_BY_SIGNATURE),
            "type": _python_type(own),
            "required": name in required,
        }
        for name, own in _properties(tool).items()
    }
    description = _with_rest(tool.description, tool.parameters, _SAID_OF_FUNCTION)
    return {"name": tool.name, "description": description, "parameter_definitions": definitions}


def _properties(tool: Tool) -> dict[str, dict[str, Any]]:
    stated = tool.parameters.get("properties") or {}
    return {name: own if isinstance(own, dict) else {} for name, own in stated.items()}


def _python_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    kind = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(kind, list):
        options = [{"type": one} for one in kind if isinstance(one, str)]
    if isinstance(options, list) and options:
        return f"Union[{','.join(map(_python_type, options))}]"
    if kind == "array":
        return f"List[{_python_type(schema.get('items'))}]"
    if kind == "object":
        return f"Dict[str, {_python_type(schema.get('additionalProperties'))}]"
    return PYTHON_TYPES.get(str(kind), "Any")


def _with_rest(description: Any, schema: dict[str, Any], said: set[str]) -> str:
    rest = {key: value for key, value in schema.items() if key not in said}
    addition = f"Schema: {json.dumps(rest, ensure_ascii=False)}" if rest else ""
    return " ".join(filter(None, (str(description or ""), addition)))
