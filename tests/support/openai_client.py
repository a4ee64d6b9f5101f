"""The official OpenAI client against a server of our own, and answers that a test dictates."""

import contextlib
import warnings
from unittest import mock

import httpx2
import openai

from lensport.backend.sampling import SamplingParams
from tests.support.hosting import hosting

HELLO = [{"role": "user", "content": "Hello"}]


def client_of(server, key="unused"):
    """It uses no proxy, and asks nobody for credentials since it is given a key. Loading certificates is slow."""
    direct = httpx2.Client(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct)


@contextlib.contextmanager
def connected(bundle, **options):
    """A running server, its app, and a client."""
    with hosting(bundle, **options) as (server, app, gate), client_of(server, options.get("token", "unused")) as client:
        gate.open()
        yield server, app, client


def dictating(app, text):
    """At a temperature above 0, the model then samples the tokens of this text, and an EOS."""
    prompter = app.service.bundle.prompter
    script = [*prompter.text_ids(text), *prompter.rules.eos_ids]
    return mock.patch.object(SamplingParams, "on_host", lambda self, _: script[min(self.index, len(script) - 1)])


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def complete(client, prompt, **fields):
    """The client calls this route deprecated, but evaluation harnesses depend on it."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return client.completions.create(model="any", prompt=prompt, **fields)


def streamed_chat(client, messages=HELLO, **fields):
    """The chunks, and the answer that the client's own code puts together from them."""
    options = {"include_usage": True}
    with client.chat.completions.stream(model="any", messages=messages, stream_options=options, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        return chunks, stream.current_completion_snapshot


def alerts_in(*responses):
    return [alert for each in responses for alert in getattr(each, "lensport", {}).get("alerts", [])]


def gist(choice):
    """All of a choice that must be the same whether it is streamed or not. Calls get random ids."""
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason
