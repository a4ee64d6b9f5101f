"""Check a request once, against a bundle and its limits, and turn it into an `EngineRequest`."""

import math
import secrets
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from lensport.backend.buffers import FLOAT, Ints
from lensport.bundle.folder import Bundle
from lensport.concepts.directions import ConceptRequest
from lensport.engine.request import EngineRequest, column_of
from lensport.errors import InvalidRequest
from lensport.service.body import typed
from lensport.service.concepts import ConceptChecker
from lensport.service.interventions import checked_edits, checked_vectors, described, with_absolute_positions
from lensport.service.limits import Limits, require_within
from lensport.service.names import lens_index, require_real, site_indices
from lensport.text.chat import Chat
from lensport.text.prompts import Encoded
from lensport.transcripts.messages import plain_chat
from lensport_schemas.requests import ActivationsRequest, AnalyzeRequest, Input, Mode, TokenizeRequest

_INPUTS = ("prompt", "chat", "input_token_ids")
_MOST_STOPS = 16
_LONGEST_STOP = 256


@dataclass(frozen=True, slots=True)
class Cell:
    """One site and mode of a `token` line's results. `column` is its index among the engine request's columns."""

    site: str
    mode: Mode
    column: int


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedRequest:
    """A checked request: the engine's part of it, and all that is needed to label the results.

    `messages` has the index of each prompt token's chat message, as in `Encoded`. `interventions` and `ignored` are
    reported in `meta`.
    """

    request: EngineRequest
    sites: list[str]
    modes: list[Mode]
    cells: list[Cell]
    messages: list[int | None] | None
    interventions: list[dict[str, Any]]
    ignored: list[str]
    concepts: ConceptRequest | None = None
    concept_sites: list[str] | None = None


@dataclass(frozen=True, slots=True)
class Tokenization:
    """The answer to a request to tokenize. `exact_id` is the token whose bytes are exactly the text's, if any."""

    encoded: Encoded
    exact_id: int | None
    bundle_digest: str


class RequestChecker:
    """Checks requests for one bundle. Each method takes a request's `fields` as plain JSON values."""

    def __init__(self, bundle: Bundle, limits: Limits, context: int) -> None:
        self._bundle = bundle
        self.limits = limits
        self.context = context
        self._concepts = ConceptChecker(bundle, limits, context)

    def prepare(self, fields: Any) -> PreparedRequest:
        """Check a request to analyze, and tokenize its input."""
        request = typed(fields, AnalyzeRequest)
        bundle = self._bundle
        self._check_readout(request)
        modes = list(dict.fromkeys(request.modes))
        lens = lens_index(bundle, request.lens)
        sites = site_indices(bundle, request.sites, bundle.lenses[lens] if "jacobian" in modes else None)
        encoded = self._encode(request, fields)
        interventions = with_absolute_positions(request.interventions or [], len(encoded.token_ids))
        wanted = [
            (bundle.sites[site], mode, column_of(site, mode, lens, len(bundle.sites)))
            for site in sites
            for mode in modes
        ]
        columns = tuple(dict.fromkeys(column for _, _, column in wanted))
        prompt_length = len(encoded.token_ids)
        length = min(prompt_length + request.max_new_tokens, self.context)
        concepts = self._concepts.check(request, sites, lens)
        checked = EngineRequest(
            token_ids=encoded.token_ids,
            columns=columns,
            max_new_tokens=length - prompt_length,
            top_k=request.top_k,
            words_only=request.filter_non_word_tokens,
            pinned_ids=tuple(request.pinned_token_ids or ()),
            logprobs=request.logprobs,
            temperature=request.temperature,
            top_p=1.0 if request.top_p is None else request.top_p,
            seed=secrets.randbits(32) if request.seed is None else request.seed,
            stop=_stop_texts(request),
            lens=lens,
            edits=checked_edits(bundle, bundle.lenses[lens], interventions, self.limits, self.context),
            read_positions=self._read_positions(request, prompt_length, length),
            probes=checked_vectors(request.probes, bundle.width, "probes") if request.probes else None,
            probe_sites=tuple(sites),
            cache_salt=request.cache_salt,
            turn_end=encoded.turn_end,
        )
        return PreparedRequest(
            request=checked,
            sites=[bundle.sites[site] for site in sites],
            modes=modes,
            cells=[Cell(site, mode, columns.index(column)) for site, mode, column in wanted],
            messages=encoded.messages,
            interventions=[described(each) for each in interventions],
            ignored=[*unknown_keys(fields, request), *encoded.ignored, *_idle(request, fields, prompt_length, length)],
            concepts=concepts,
            concept_sites=None if concepts is None else [bundle.sites[site] for site in concepts.sites],
        )

    def prepare_activations(self, fields: Any) -> PreparedRequest:
        """Check a request for activations. The engine returns each column's vectors, and `cells` name the columns."""
        request = typed(fields, ActivationsRequest)
        prepared = self.prepare(
            {key: fields[key] for key in request.__struct_fields__ if key in fields} | {"max_new_tokens": 0}
        )
        asked = prepared.request
        size = (
            FLOAT.itemsize
            * self._bundle.width
            * len(prepared.cells)
            * len(asked.positions_read(0, len(asked.token_ids)))
        )
        if size > self.limits.max_activation_bytes:
            over = f"over the limit of {self.limits.max_activation_bytes} (max_activation_bytes)"
            raise InvalidRequest(f"these activations take {size} bytes, {over}; name fewer sites or read_positions")
        return replace(
            prepared,
            request=replace(asked, keep_activations=True),
            ignored=[*unknown_keys(fields, request), *prepared.ignored],
        )

    def tokenize(self, fields: Any) -> Tokenization:
        """Tokenize a bare `text`, or else a prompt or chat exactly as an analysis would."""
        if isinstance(fields, dict) and "text" not in fields and set(fields) & set(_INPUTS):
            return Tokenization(self._encode(typed(fields, Input), fields), None, self._bundle.digest)
        request = typed(fields, TokenizeRequest)
        prompter = self._bundle.prompter
        self._require_short(request.text, "text")
        token_ids = prompter.text_ids(request.text, self.context)
        self._require_usable(token_ids, "text")
        exact_id = prompter.vocabulary.id_of(request.bytes_base64 or request.text.encode())
        return Tokenization(Encoded(token_ids), exact_id, self._bundle.digest)

    def _check_readout(self, request: AnalyzeRequest) -> None:
        limits = self.limits
        pins = request.pinned_token_ids or []
        if request.top_k > limits.max_top_k:
            raise InvalidRequest(f"top_k {request.top_k} is over the limit of {limits.max_top_k} (max_top_k)")
        if not math.isfinite(request.temperature):
            raise InvalidRequest("temperature must be finite")
        require_within(pins, limits.max_pins, "pinned_token_ids", "max_pins")
        require_within(request.probes or [], limits.max_probes, "probes", "max_probes")
        require_real(self._bundle, pins, "pinned_token_ids")

    def _encode(self, request: Input, fields: Any) -> Encoded:
        """Tokenize a request's one input. A chat's messages come from `fields`, where they have all their keys."""
        given = [name for name in Input.__struct_fields__ if getattr(request, name) is not None]
        inputs = [name for name in given if name in _INPUTS]
        others = [name for name in given if name not in _INPUTS]
        if len(inputs) != 1:
            raise InvalidRequest(
                f"give exactly one of prompt, chat and input_token_ids, not {' and '.join(inputs) or 'none'}"
            )
        if request.chat is None and others:
            raise InvalidRequest(f"{others[0]} goes with `chat`, not with `{inputs[0]}`")
        if request.prompt is not None:
            self._require_short(request.prompt, "prompt")
            encoded = Encoded(self._bundle.prompter.prompt_ids(request.prompt, self.context))
        elif request.chat is not None:
            require_within(request.chat, self.limits.max_chat_messages, "chat", "max_chat_messages")
            encoded = self._encode_chat(request, fields["chat"])
        else:
            encoded = Encoded(request.input_token_ids or [])
        if not encoded.token_ids:
            raise InvalidRequest(f"{inputs[0]} is empty: it has no tokens to read")
        self._require_usable(encoded.token_ids, inputs[0])
        return encoded

    def _encode_chat(self, request: Input, messages: list[Any]) -> Encoded:
        """Tokenize a chat. Tokens refer to the messages as they were sent, even where one has become several."""
        plain = plain_chat(messages, "chat")
        chat = Chat(
            messages=plain.messages,
            tools=request.tools,
            variables=request.chat_template_kwargs or {},
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
        )
        encoded = self._bundle.prompter.encode_chat(chat, self.context)
        owners = encoded.messages and [None if each is None else plain.origins[each] for each in encoded.messages]
        return replace(encoded, messages=owners, ignored=[*plain.ignored, *encoded.ignored])

    def _require_short(self, text: str, name: str) -> None:
        """Refuse a text by its length alone if it can't possibly fit, since tokenizing it would take long."""
        if len(text) > self.context and len(text) > self.context * self._bundle.prompter.vocabulary.longest_token:
            limit = f"the context limit of {self.context} tokens (max_context)"
            raise InvalidRequest(f"{name} has {len(text)} characters, which can't fit {limit}")

    def _require_usable(self, ids: list[int], name: str) -> None:
        if len(ids) > self.context:
            raise InvalidRequest(f"{name} has more tokens than the context limit of {self.context} (max_context)")
        require_real(self._bundle, ids, name)

    def _read_positions(self, request: AnalyzeRequest, prompt_length: int, length: int) -> Ints | None:
        """Return the absolute positions to read, in ascending order, or None for all of them."""
        if request.read_from is not None:
            if request.read_positions is not None:
                raise InvalidRequest("give read_positions or read_from, not both")
            return np.arange(min(length, max(0, _absolute(request.read_from, prompt_length))), length)
        if request.read_positions is None:
            return None
        require_within(request.read_positions, self.context, "read_positions", "max_context")
        positions = {_absolute(position, prompt_length) for position in request.read_positions}
        return np.array(sorted(position for position in positions if 0 <= position < length), np.int64)


def unknown_keys(fields: dict[str, Any], request: msgspec.Struct) -> list[str]:
    """List the keys that the request's type lacks. A lone surrogate, which no client could read back, is escaped."""
    return [key.encode(errors="backslashreplace").decode() for key in fields if key not in request.__struct_fields__]


def _absolute(position: int, prompt_length: int) -> int:
    return position if position >= 0 else prompt_length + position


def _stop_texts(request: AnalyzeRequest) -> tuple[bytes, ...]:
    texts = [request.stop] if isinstance(request.stop, str) else request.stop or []
    if len(texts) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in texts):
        raise InvalidRequest(f"stop is over the limit of {_MOST_STOPS} texts of {_LONGEST_STOP} characters")
    return tuple(text.encode(errors="surrogatepass") for text in texts)


def _idle(request: AnalyzeRequest, fields: Any, prompt_length: int, length: int) -> list[str]:
    """List the paths of what has no effect: positions out of range, unknown inner keys, and unusable fields."""

    def outside(name: str, positions: list[int] | None) -> list[str]:
        return [f"{name}[{i}]" for i, p in enumerate(positions or []) if not 0 <= _absolute(p, prompt_length) < length]

    paths = outside("read_positions", request.read_positions)
    for number, (each, given) in enumerate(
        zip(request.interventions or [], fields.get("interventions") or [], strict=True)
    ):
        own = [key for key in unknown_keys(given, each) if key != "kind"] + outside("positions", each.positions)
        paths += [f"interventions[{number}].{path}" for path in own]
    for number, (concept, given) in enumerate(zip(request.concepts or [], fields.get("concepts") or [], strict=True)):
        paths += [f"concepts[{number}].{key}" for key in unknown_keys(given, concept)]
    idle = {
        "concepts": bool(request.concepts) and request.concept_sites == [],
        "concept_sites": bool(request.concept_sites) and not request.concepts,
        "read_from": request.read_from is not None and request.read_from >= length,
        "top_p": request.top_p not in (None, 1) and not request.temperature,
        "probes": bool(request.probes) and request.sites == [],
    }
    return paths + [name for name, is_idle in idle.items() if is_idle]
