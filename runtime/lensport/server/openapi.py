"""The OpenAPI document, generated from the message types."""

from functools import cache
from importlib import metadata
from typing import Any

import msgspec

from lensport.server.openapi_monitoring import TYPES, monitoring_paths
from lensport_schemas.attribution import AttributeRequest, Attribution
from lensport_schemas.manifest import Manifest
from lensport_schemas.messages import (
    PROTOCOL,
    Decomposition,
    Direction,
    Error,
    Health,
    Message,
    PlainTranscript,
    Tokenized,
)
from lensport_schemas.requests import (
    ActivationsRequest,
    AnalyzeRequest,
    DecomposeRequest,
    DirectionRequest,
    Input,
    TokenizeRequest,
    TranscriptRequest,
)
from lensport_schemas.routes import (
    ACTIVATIONS,
    ANALYZE,
    ATTRIBUTE,
    DECOMPOSE,
    DIRECTION,
    HEALTH,
    MANIFEST,
    TOKENIZE,
    TRANSCRIPT,
)

_REFERENCE = "#/components/schemas/{name}"
_REFUSALS = {
    "400": "The request is invalid.",
    "401": "The request has no valid bearer token.",
    "413": "The body is too large.",
    "503": "The server is full, stopping or broken.",
}


@cache
def openapi_document() -> dict[str, Any]:
    types: list[Any] = [Health, Manifest, Message, Error, AnalyzeRequest, TokenizeRequest, Input, Tokenized]
    types += [ActivationsRequest, DecomposeRequest, Decomposition, DirectionRequest, Direction]
    types += [AttributeRequest, Attribution]
    types += [TranscriptRequest, PlainTranscript]
    schemas, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    health, manifest, message, error, request, text, given, tokens, *vectors, saved, plain = schemas
    activations, decompose, decomposition, token, direction, attribute, attribution = vectors
    refusals = {status: _content(why, error, "application/x-ndjson") for status, why in _REFUSALS.items()}

    def post(summary: str, body: dict[str, Any], answer: dict[str, Any]) -> dict[str, Any]:
        operation = {"summary": summary, "requestBody": _content("JSON.", body) | {"required": True}}
        return {"post": operation | {"responses": {"200": answer, **refusals}, "security": [{}, {"bearer": []}]}}

    return {
        "openapi": "3.1.0",
        "info": {"title": f"lensport ({PROTOCOL})", "version": metadata.version("lensport")},
        "paths": {
            HEALTH: _get(
                "Ask whether the server is ready.", {"200": _content("Ready.", health), "503": refusals["503"]}
            ),
            MANIFEST: _get(
                "Describe the model, its sites and its lenses.", {"200": _content("The manifest.", manifest)}
            ),
            ANALYZE: post(
                "Read an input through the lenses, and generate from it.",
                request,
                _content("A stream with one message on each line.", message, "application/x-ndjson"),
            ),
            TOKENIZE: post("Split text into tokens.", {"anyOf": [text, given]}, _content("The tokens.", tokens)),
            TRANSCRIPT: post("Convert a saved transcript to a chat.", saved, _content("The chat.", plain)),
            ACTIVATIONS: post(
                "Get residuals and projections.",
                activations,
                _content("A safetensors file.", {}, "application/octet-stream"),
            ),
            DECOMPOSE: post("Write a residual as a few tokens.", decompose, _content("The tokens.", decomposition)),
            ATTRIBUTE: post("Split a logit into what each layer adds.", attribute, _content("The parts.", attribution)),
            DIRECTION: post("Get a token's direction.", token, _content("The direction.", direction)),
            **monitoring_paths(_REFUSALS),
            "/metrics": _get(
                "Get the server's metrics.",
                {"200": _content("In Prometheus's format.", {"type": "string"}, "text/plain")},
            ),
        },
        "components": {
            "schemas": components | msgspec.json.schema_components(TYPES, ref_template=_REFERENCE)[1],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _get(summary: str, responses: dict[str, Any]) -> dict[str, Any]:
    return {"get": {"summary": summary, "responses": responses}}


def _content(description: str, schema: dict[str, Any], media: str = "application/json") -> dict[str, Any]:
    return {"description": description, "content": {media: {"schema": schema}}}
