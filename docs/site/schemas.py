"""The references for the routes and the file formats, as Markdown, from their JSON Schemas.

Each type is listed once. It is on the page of routes if a request or an answer holds it, and otherwise on the page of
formats. The manifest is both an answer and a file, and counts as a file.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from lensport.server.openapi import openapi_document
from lensport_schemas.manifest import Manifest
from lensport_schemas.recipe import Recipe
from lensport_schemas.reports import FitReport, Golden, Validation

Schema = dict[str, Any]

FILES = {
    "A recipe": Recipe,
    "lens-manifest.json": Manifest,
    "fit-report.json": FitReport,
    "validation.json": Validation,
    "fixtures/golden.json": Golden,
}
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}
# Integers are bounded by what a JavaScript number holds exactly, which is not worth saying of each.
_LARGEST_INTEGER = 2**53 - 1


def routes_reference() -> str:
    document = openapi_document()
    parts = [
        _route(f"{method.upper()} {path}", operation)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]
    types = document["components"]["schemas"]
    return "\n\n".join([*parts, "## Types", *(_type(name, types[name]) for name in _route_types())])


def formats_reference() -> str:
    roots, types = msgspec.json.schema_components(FILES.values())
    listed, parts = _route_types(), []
    for title, root in zip(FILES, roots, strict=True):
        parts += [f"## {title}", *(_type(name, types[name]) for name in _new_types(root, types, listed))]
    return "\n\n".join(parts)


def _route_types() -> list[str]:
    document = openapi_document()
    return list(_new_types(document["paths"], document["components"]["schemas"], [Manifest.__name__]))


def _new_types(value: Any, types: dict[str, Schema], seen: list[str]) -> Iterator[str]:
    """The names of the types that `value` refers to, at any depth, and that are not in `seen`. They are added to it."""
    if isinstance(value, dict) and "$ref" in value and (name := _name_of(value)) not in seen:
        seen.append(name)
        yield name
        yield from _new_types(types[name], types, seen)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _new_types(inner, types, seen)


def _route(title: str, operation: Schema) -> str:
    parts = [f"## {title}", operation.get("summary", ""), operation.get("description", "")]
    if "requestBody" in operation:
        parts.append(f"Request\n: {_content(operation['requestBody'])}")
    for status, response in operation["responses"].items():
        parts.append(f"Status {status}\n: {response['description']} {_content(response)}")
    return "\n\n".join(parts)


def _content(body: Schema) -> str:
    forms = [f"{_kind(form['schema'])} as `{media}`" for media, form in body.get("content", {}).items()]
    return f"Body: {', or '.join(forms)}." if forms else ""


def _type(name: str, schema: Schema) -> str:
    parts = [f"({_label(name)})=\n### {schema.get('title', name)}", schema.get("description", "")]
    for key, field in schema.get("properties", {}).items():
        heading = f"`{key}`: {_kind(field)}"
        if key in schema.get("required", []):
            heading += ", required"
        elif field.get("default") is not None:
            heading += f", by default `{json.dumps(field['default'])}`"
        # Only the tag of a union has no description, since msgspec adds that field itself.
        parts.append(f"{heading}\n: {field.get('description', 'The tag that tells this type from the others.')}")
    return "\n\n".join(parts)


def _kind(schema: Schema) -> str:
    """A schema in words, such as "list of integer (at least 0) or null"."""
    if "$ref" in schema:
        return f"[{_name_of(schema).rpartition('__')[2]}](#{_label(_name_of(schema))})"
    if "anyOf" in schema:
        return " or ".join(map(_kind, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{json.dumps(value)}`" for value in schema.get("enum", [schema.get("const")]))
    if isinstance(schema.get("items"), dict):
        item = _kind(schema["items"])
        return f"list of ({item})" if "anyOf" in schema["items"] or "enum" in schema["items"] else f"list of {item}"
    if schema.get("additionalProperties"):
        return f"object of {_kind(schema['additionalProperties'])}"
    bounds = [
        f"{words} {schema[key]}"
        for key, words in _BOUNDS.items()
        if key in schema and abs(schema[key]) != _LARGEST_INTEGER
    ]
    kind = schema.get("type", "any value")
    return f"{kind} ({', '.join(bounds)})" if bounds else kind


def _name_of(reference: Schema) -> str:
    return reference["$ref"].rpartition("/")[2]


def _label(name: str) -> str:
    return f"type-{name.lower()}"
