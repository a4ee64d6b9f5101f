"""The OpenAPI document's entries for OpenAI's routes, and for the monitor's flagged conversations."""

from typing import Any

import msgspec

from lensport.completions.bodies import ChatCompletion, ErrorResponse, ModelList, ServedModel, TextCompletion
from lensport.completions.fields import ChatCompletionRequest, CompletionRequest
from lensport.monitoring.alerts import FlaggedConversation, FlaggedSummary
from lensport_schemas import routes

# The document must have these among its components.
TYPES = (
    *(ChatCompletionRequest, ChatCompletion, CompletionRequest, TextCompletion),
    *(ModelList, ServedModel, ErrorResponse, FlaggedSummary, FlaggedConversation),
)
_SECURITY: list[dict[str, Any]] = [{}, {"bearer": []}]


def monitoring_paths(refusals: dict[str, str]) -> dict[str, Any]:
    """`refusals` describes each status with which a request may be refused."""
    errors = {status: _json(why, _schema(ErrorResponse)) for status, why in refusals.items()}

    def post(summary: str, body: type[msgspec.Struct], answer: type[msgspec.Struct]) -> dict[str, Any]:
        answers = _json("The answer. With `stream`, each event's data is one chunk of it.", _schema(answer))
        answers["content"]["text/event-stream"] = {"schema": _schema(answer)}
        operation = {"summary": summary, "requestBody": _json("JSON.", _schema(body)) | {"required": True}}
        return {"post": operation | {"responses": {"200": answers, **errors}, "security": _SECURITY}}

    def get(summary: str, answer: dict[str, Any], **in_path: str) -> dict[str, Any]:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": kind}} for name, kind in in_path.items()
        ]
        responses = {"200": _json("JSON.", answer)}
        return {"get": {"summary": summary, "parameters": parameters, "responses": responses, "security": _SECURITY}}

    summaries = {"type": "array", "items": _schema(FlaggedSummary)}
    return {
        routes.CHAT_COMPLETIONS: post("Answer a chat, as OpenAI does.", ChatCompletionRequest, ChatCompletion),
        routes.COMPLETIONS: post("Continue a text, as OpenAI does.", CompletionRequest, TextCompletion),
        routes.MODELS: get("List the served model, as OpenAI does.", _schema(ModelList)),
        routes.MODELS + "/{model}": get("Describe the served model.", _schema(ServedModel), model="string"),
        routes.ALERTS: get("List the flagged conversations that are kept, newest first.", summaries),
        routes.ALERTS + "/{number}": get("Get a flagged conversation.", _schema(FlaggedConversation), number="integer"),
    }


def _schema(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}


def _json(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
