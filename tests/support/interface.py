"""The public interface as data: each name, with its parameters written as in a Python signature.

`python -m tests.support.interface > tests/fixtures/interfaces/release-N.json` records it for a release.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import falcon.inspect
import msgspec
import typer

import lensport
import lensport_schemas
from lensport.cli import create_cli

BUNDLE = Path(__file__).parents[1] / "fixtures/bundle-format-1"
PROTOCOLS = ("iter", "next", "enter", "exit", "aiter", "anext", "aenter", "aexit", "await", "repr_html")


def current_interface():
    return python_names() | schema_names() | commands() | routes()


def python_names():
    found = {}
    for name in lensport.__all__:
        found |= _described(f"lensport.{name}", getattr(lensport, name))
    return found


def schema_names():
    """The types that each module defines, and the constants and aliases beside them."""
    found = {}
    for listed in pkgutil.iter_modules(lensport_schemas.__path__, "lensport_schemas."):
        module = importlib.import_module(listed.name)
        source = inspect.getsource(module)
        for name, value in vars(module).items():
            defined = any(f"\n{start}" in source for start in (f"class {name}(", f"{name} = ", f"{name}: "))
            if defined and not name.startswith("_") and listed.name != "lensport_schemas.generate":
                found |= _described(f"{listed.name}.{name}", value)
    return found


def commands():
    """Arguments go by their place alone. Each flag, and each variable that it reads, is a keyword."""
    found = {}
    for name, command in typer.main.get_command(create_cli()).commands.items():
        arguments, flags = [], []
        for parameter in command.params:
            optional = "" if parameter.required else "=..."
            if parameter.param_type_name == "argument":
                arguments.append(f"argument{len(arguments) + 1}{optional}")
            else:
                first, *others = [*parameter.opts, *parameter.secondary_opts]
                flags += [first + optional, *(f"{other}=..." for other in others)]
            flags += [f"{parameter.envvar}=..."] if parameter.envvar else []
        found[f"lensport {name}"] = [*arguments, "*", *flags]
    return found


def routes():
    app = lensport.create_app(BUNDLE)
    app.close()
    listed = falcon.inspect.inspect_routes(app)
    # As OpenAPI writes a path, without Falcon's converters such as `{number:int}`.
    paths = {route: re.sub(r":\w+}", "}", route.path) for route in listed}
    return {f"{each.method} {paths[route]}": [] for route in listed for each in route.methods if not each.internal}


def _described(name, value):
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return {name: []}
    found = {name: [] if inspect.isclass(value) and issubclass(value, Exception) else _parameters(value)}
    if inspect.isclass(value) and not issubclass(value, msgspec.Struct):
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        protocols = [member for member in dir(value) if member.strip("_") in PROTOCOLS]
        for member in [*(member for member in dir(value) if not member.startswith("_")), *fields, *protocols]:
            method = getattr(value, member, None)
            found[f"{name}.{member}"] = _parameters(method)[1:] if inspect.isfunction(method) else []
    return found


def _parameters(function):
    """A default is recorded only if it is a plain value."""
    written = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL) and "*" not in written:
            written.append("*")
        if each.kind is each.VAR_KEYWORD:
            written.append("**")
        elif each.kind is not each.VAR_POSITIONAL:
            plain = each.default is None or isinstance(each.default, bool | int | float | str)
            default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
            written.append(each.name + default)
    return written


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(current_interface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
