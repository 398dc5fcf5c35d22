"""Reads the vendors' own packages. It is a program, because two of them have their own Python.

`describe TYPE` prints a request's type as a tree. `validate` reads a list of types' names with
values, and prints what is wrong with them.
"""

import inspect
import json
import pkgutil
import sys
import typing

import pydantic
import typing_extensions as extensions

# A method's parameters that are not part of the body.
_OF_THE_CLIENT = {"self", "request_options", "accepts", "return"}


def _members(annotation):
    """What a value, or an element of it, may be."""
    origin, arguments = extensions.get_origin(annotation), extensions.get_args(annotation)
    if origin in (typing.Literal, extensions.Literal):
        return [{"literal": value} for value in arguments]
    if origin is typing.Annotated:
        arguments = arguments[:1]
    if origin:
        return [member for argument in arguments for member in _members(argument)]
    fields = _fields(annotation)
    if fields is None:
        return []
    return [{"fields": {name: _members(own) for name, own in fields.items()}}]


def _fields(annotation):
    if extensions.is_typeddict(annotation):
        return extensions.get_type_hints(annotation)
    if inspect.isfunction(annotation):
        hints = extensions.get_type_hints(annotation)
        return {name: hint for name, hint in hints.items() if name not in _OF_THE_CLIENT}
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        annotation.model_rebuild()
        return {own.alias or name: own.annotation for name, own in annotation.model_fields.items()}
    return None


def _problems(pairs):
    adapters = {name: pydantic.TypeAdapter(pkgutil.resolve_name(name)) for name in dict(pairs)}
    for name, value in pairs:
        try:
            adapters[name].validate_json(json.dumps(value))
        except pydantic.ValidationError as error:
            yield f"{json.dumps(value)[:500]}\n{str(error)[:2000]}"


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        print(json.dumps(_members(pkgutil.resolve_name(sys.argv[2]))))
    else:
        print(json.dumps(list(_problems(json.load(sys.stdin)))))
