"""Write a generation's deltas in OpenAI's form: as server-sent events, or joined into one response."""

import secrets
import string
import time
from collections import Counter
from collections.abc import Generator, Iterable
from typing import Any

import msgspec
from msgspec import UNSET

from lensport.bundle.folder import Bundle
from lensport.completions import bodies
from lensport.completions.fields import BadField
from lensport.completions.generation import Counts
from lensport.completions.parsing.parser import Content, Reasoning, ToolCall
from lensport.completions.plan import Delta, Plan, ScoredToken
from lensport.errors import LensportError, Unauthorized
from lensport.monitoring.alerts import Alert

# Mistral's templates refuse any id for a tool call but nine letters and digits.
_CALL_ID_LENGTH = 9
_HEARTBEAT = b": waiting\n\n"
_END = b"data: [DONE]\n\n"


class ResponseWriter:
    """Writes the answer to one request."""

    def __init__(self, plan: Plan, bundle: Bundle) -> None:
        self._plan = plan
        self._vocabulary = bundle.prompter.vocabulary
        chat_object = "chat.completion.chunk" if plan.stream else "chat.completion"
        self._header: dict[str, Any] = {
            "id": ("chatcmpl-" if plan.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": chat_object if plan.is_chat else "text_completion",
            "created": int(time.time()),
            "model": bundle.manifest.model.repo_id,
            "system_fingerprint": bundle.digest,
        }
        self._calls_sent: Counter[int] = Counter()

    def whole(self, deltas: Iterable[Delta | None], counts: Counts) -> bytes:
        joined = [Delta(index) for index in range(self._plan.choices)]
        for delta in filter(None, deltas):
            joined[delta.index].extend(delta)
        alerts = [alert for delta in joined for alert in self._alerts_of(delta)]
        extension = bodies.Extension(alerts, self._plan.ignored or UNSET)
        return self._encode([self._choice(delta) for delta in joined], usage=_usage(counts), lensport=extension)

    def events(self, deltas: Iterable[Delta | None], counts: Counts) -> Generator[bytes, None, None]:
        """Each choice is opened at once and in order, which the official client needs to put a stream together."""
        for index in range(self._plan.choices):
            ignored = bodies.Extension([], self._plan.ignored) if self._plan.ignored and index == 0 else UNSET
            opening = (
                bodies.ChatChoice(index=index, delta=bodies.AnswerMessage(role="assistant"))
                if self._plan.is_chat
                else self._choice(Delta(index))
            )
            yield _event(self._encode([opening], lensport=ignored))
        for delta in deltas:
            if delta is None:
                yield _HEARTBEAT
                continue
            extension = bodies.Extension(self._alerts_of(delta)) if delta.alerts else UNSET
            yield _event(self._encode([self._choice(delta)], lensport=extension))
        if self._plan.include_usage:
            yield _event(self._encode([], usage=_usage(counts)))
        yield _END

    def _encode(self, choices: list[Any], **fields: Any) -> bytes:
        kind = bodies.ChatCompletion if self._plan.is_chat else bodies.TextCompletion
        return msgspec.json.encode(kind(choices=choices, **self._header, **fields))

    def _alerts_of(self, delta: Delta) -> list[Alert]:
        if self._plan.choices == 1:
            return delta.alerts
        return [msgspec.structs.replace(alert, choice=delta.index) for alert in delta.alerts]

    def _choice(self, delta: Delta) -> bodies.ChatChoice | bodies.TextChoice:
        text = "".join(part.text for part in delta.parts if isinstance(part, Content))
        has_logprobs = self._plan.has_logprobs
        if not self._plan.is_chat:
            listed = self._text_logprobs(delta.logprobs) if has_logprobs else None
            return bodies.TextChoice(index=delta.index, text=text, logprobs=listed, finish_reason=delta.finish_reason)
        reasoning = "".join(part.text for part in delta.parts if isinstance(part, Reasoning))
        calls = [self._call(delta.index, part) for part in delta.parts if isinstance(part, ToolCall)]
        message = bodies.AnswerMessage(reasoning_content=reasoning or UNSET, tool_calls=calls or UNSET)
        choice = bodies.ChatChoice(index=delta.index, finish_reason=delta.finish_reason)
        if has_logprobs:
            choice.logprobs = bodies.ChatLogprobs([self._chat_logprob(token) for token in delta.logprobs])
        if self._plan.stream:
            # An answer with no calls has a text even if it is empty, as it does when it is sent whole.
            ends_without_calls = delta.finish_reason is not None and not self._calls_sent[delta.index]
            message.content = text if text or ends_without_calls else UNSET
            choice.delta = message
        else:
            message.role = "assistant"
            message.content = text if text or not calls else None
            choice.message = message
        return choice

    def _call(self, choice: int, call: ToolCall) -> bodies.AnswerToolCall:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
        index = self._calls_sent[choice] if self._plan.stream else UNSET
        self._calls_sent[choice] += 1
        return bodies.AnswerToolCall(call_id, "function", bodies.CalledFunction(call.name, call.arguments), index)

    def _chat_logprob(self, token: ScoredToken) -> bodies.ChatTokenLogprob:
        assert token.logprob is not None
        spelling = self._vocabulary.bytes_of
        top = [bodies.TopLogprob(self._name(each), logprob, list(spelling(each))) for each, logprob in token.top]
        return bodies.ChatTokenLogprob(self._name(token.id), token.logprob, list(spelling(token.id)), top)

    def _text_logprobs(self, tokens: list[ScoredToken]) -> bodies.TextLogprobs:
        return bodies.TextLogprobs(
            tokens=[self._name(token.id) for token in tokens],
            token_logprobs=[token.logprob for token in tokens],
            top_logprobs=[self._alternatives(token) for token in tokens],
            text_offset=[token.offset for token in tokens],
        )

    def _alternatives(self, token: ScoredToken) -> dict[str, float] | None:
        """Of two tokens with the same text, the likelier stands."""
        if token.logprob is None:
            return None
        found: dict[str, float] = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(self._name(token_id), logprob)
        return found

    def _name(self, token_id: int) -> str:
        """A token's text. Part of a character is spelled out as OpenAI does it, so that no two parts look alike."""
        spelling = self._vocabulary.bytes_of(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def error_body(error: LensportError) -> bytes:
    param, code = (error.param, error.openai_code) if isinstance(error, BadField) else (None, None)
    details = bodies.ErrorDetails(
        message=_encodable(str(error)),
        type="invalid_request_error" if error.status < 500 else "server_error",
        param=param and _encodable(param),
        code="invalid_api_key" if isinstance(error, Unauthorized) else code or error.code,
    )
    return msgspec.json.encode(bodies.ErrorResponse(details))


def error_event(error: LensportError) -> bytes:
    return _event(error_body(error))


def _encodable(text: str) -> str:
    """A lone surrogate from the request is spelled out, since UTF-8 can't hold it."""
    return text.encode(errors="backslashreplace").decode()


def _event(body: bytes) -> bytes:
    return b"data: %b\n\n" % body


def _usage(counts: Counts) -> bodies.Usage:
    total = counts.prompt_tokens + counts.completion_tokens
    details = bodies.PromptTokensDetails(counts.cached_tokens)
    return bodies.Usage(counts.prompt_tokens, counts.completion_tokens, total, details)
