"""Every public name, argument, option, route and field has a description, from which the references are generated."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from typing import Annotated

import msgspec
import typer

import lensport
import lensport_schemas
from lensport.cli import create_cli
from lensport.server.openapi import openapi_document
from tests.support.interface import routes

# These serve the viewer and the OpenAPI document itself.
OUTSIDE_THE_API = {"GET /", "GET /viewer/{name}", "GET /openapi.json"}


def entries(docstring, *sections):
    """The names that a Google-style docstring describes under any of these headings."""
    blocks = re.findall(rf"(?m)^(?:{'|'.join(sections)}):\n((?:    .*\n?|\n)+)", docstring)
    return {name for block in blocks for name in re.findall(r"(?m)^    \**(\w+)(?: \(.*\))?:\s+\S", block)}


def undescribed_in_function(name, function):
    docstring = inspect.getdoc(function) or ""
    described = entries(docstring, "Args", "Keyword Args") | {"self", "cls"}
    arguments = [f"{name}({each})" for each in inspect.signature(function).parameters if each not in described]
    return arguments if docstring else [name, *arguments]


def undescribed_in_class(name, kind):
    docstring = inspect.cleandoc(kind.__doc__ or "")
    # A dataclass with no docstring is given its signature as one.
    missing = [name] if not docstring or docstring.startswith(f"{kind.__name__}(") else []
    attributes = entries(docstring, "Attributes", "Args")
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*dir(kind), *fields} - {*dir(Exception), *attributes}):
        value = inspect.getattr_static(kind, member, None)
        if member.startswith("_"):
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            missing += undescribed_in_function(f"{name}.{member}", getattr(kind, member))
        elif not (hasattr(value, "__get__") and value.__doc__):
            missing.append(f"{name}.{member}")
    return missing


def undescribed_in_struct(kind):
    missing = [] if kind.__doc__ else [kind.__name__]
    for field in msgspec.inspect.type_info(kind).fields:
        schema = getattr(field.type, "extra_json_schema", None) or {}
        if not schema.get("description"):
            missing.append(f"{kind.__name__}.{field.name}")
    return missing


def undescribed_in_command(name, command):
    missing = [] if command.help else [name]
    missing += [f"{name} {parameter.opts[0]}" for parameter in command.params if not parameter.help]
    for inner_name, inner in getattr(command, "commands", {}).items():
        missing += undescribed_in_command(f"{name} {inner_name}", inner)
    return missing


def test_every_python_name_and_argument_is_described():
    missing = []
    for name in lensport.__all__:
        value = getattr(lensport, name)
        missing += (undescribed_in_class if inspect.isclass(value) else undescribed_in_function)(name, value)
    assert missing == []


def test_every_schema_type_and_field_is_described():
    listed = pkgutil.walk_packages(lensport_schemas.__path__, "lensport_schemas.")
    kinds = {
        kind
        for module in listed
        for name, kind in vars(importlib.import_module(module.name)).items()
        if isinstance(kind, msgspec.StructMeta) and kind.__module__ == module.name and not name.startswith("_")
    }
    assert len(kinds) > 50
    assert [name for kind in kinds for name in undescribed_in_struct(kind)] == []


def test_every_command_argument_and_option_is_described():
    assert undescribed_in_command("lensport", typer.main.get_command(create_cli())) == []


def test_every_route_is_described():
    described = {
        f"{method.upper()} {path}"
        for path, operations in openapi_document()["paths"].items()
        for method, operation in operations.items()
        if operation.get("summary")
    }
    assert {route for route in routes() if not route.startswith("HEAD")} - OUTSIDE_THE_API == described


def test_every_field_of_a_request_or_an_answer_is_described():
    """This also covers the types of OpenAI's routes. msgspec itself adds the field that tags a union."""
    missing = [
        f"{name}.{key}"
        for name, schema in openapi_document()["components"]["schemas"].items()
        for key, field in schema["properties"].items()
        if "description" not in field and not (key == "kind" and len(field.get("enum", [])) == 1)
    ]
    assert missing == []


def test_what_has_no_description_is_found():
    @dataclasses.dataclass
    class Sample:
        """A sample.

        Attributes:
            told: This one is described.
        """

        told: int
        untold: int = 0

        @property
        def bare(self): ...

        def method(self, first, second, **rest):
            """Do something.

            Args:
                first: This one is described, and
                    second: is only mentioned.
                **rest: So is this one.
            """

    class Record(msgspec.Struct):
        told: Annotated[int, msgspec.Meta(description="This one is described.")]
        untold: Annotated[int, msgspec.Meta(ge=0)]

    cli = typer.Typer(add_completion=False)

    @cli.command()
    def run(path: str, told: Annotated[int, typer.Option(help="This one is described.")] = 0, untold: int = 0): ...

    assert undescribed_in_class("Sample", Sample) == ["Sample.bare", "Sample.method(second)", "Sample.untold"]
    assert undescribed_in_struct(Record) == ["Record", "Record.untold"]
    assert undescribed_in_command("run", typer.main.get_command(cli)) == ["run", "run path", "run --untold"]
