"""Check a request against a bundle and its limits, once, and turn it into the engine's."""

import math
import secrets
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

from lensport.backend.decoder import Edit
from lensport.bundle.folder import Bundle
from lensport.engine.edits import edits_of
from lensport.engine.request import EngineRequest, column_of
from lensport.errors import InvalidRequest, UnsupportedSite, brief
from lensport.service.body import typed
from lensport.service.limits import Limits
from lensport.text.chat import Chat
from lensport_schemas.requests import AnalyzeRequest, Intervention, Mode, Steer, Swap, TokenizeRequest

_STRONGEST_STEER = 1e6
_CHAT_FIELDS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, slots=True)
class Cell:
    """One result of a token line. `column` is its place in the engine request's columns."""

    site: str
    mode: Mode
    column: int


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: EngineRequest
    sites: list[str]
    modes: list[Mode]
    cells: list[Cell]


@dataclass(frozen=True, slots=True)
class Tokenization:
    """`exact_id` is the one token that has the text's very bytes."""

    token_ids: list[int]
    exact_id: int | None


class RequestChecker:
    def __init__(self, bundle: Bundle, limits: Limits, context: int) -> None:
        self._bundle, self._limits = bundle, limits
        self._site_index = {site: index for index, site in enumerate(bundle.sites)}
        self.context = context

    def prepare(self, fields: Any) -> PreparedRequest:
        request = typed(fields, AnalyzeRequest)
        limits, pins, interventions = (
            self._limits,
            request.pinned_token_ids or [],
            request.interventions or [],
        )
        if request.top_k > limits.max_top_k:
            raise InvalidRequest(f"top_k {request.top_k} is over the limit of {limits.max_top_k} (max_top_k)")
        if not math.isfinite(request.temperature):
            raise InvalidRequest("temperature must be finite")
        _within(pins, limits.max_pins, "pinned_token_ids", "max_pins")
        _within(interventions, limits.max_interventions, "interventions", "max_interventions")
        self._require_real(pins, "pinned_token_ids")
        sites = self._bundle.sites if request.sites is None else self._known_sites(request.sites)
        modes, token_ids = list(dict.fromkeys(request.modes)), self._token_ids(request, fields)
        wanted = [(s, m, column_of(self._site_index[s], m, len(self._site_index))) for s in sites for m in modes]
        columns = tuple(dict.fromkeys(column for _, _, column in wanted))
        checked = EngineRequest(
            token_ids=token_ids,
            columns=columns,
            max_new_tokens=min(request.max_new_tokens, self.context - len(token_ids)),
            top_k=request.top_k,
            words_only=request.filter_non_word_tokens,
            pinned_ids=tuple(pins),
            logprobs=request.logprobs,
            temperature=request.temperature,
            seed=secrets.randbits(32) if request.seed is None else request.seed,
            edits=tuple(edit for intervention in interventions for edit in self._edits(intervention)),
        )
        cells = [Cell(site, mode, columns.index(column)) for site, mode, column in wanted]
        return PreparedRequest(checked, sites, modes, cells)

    def tokenize(self, fields: Any) -> Tokenization:
        request, prompter = typed(fields, TokenizeRequest), self._bundle.prompter
        token_ids = self._usable(prompter.text_ids(request.text, self.context), "text")
        return Tokenization(token_ids, prompter.vocabulary.id_of(request.bytes_base64 or request.text.encode()))

    def _token_ids(self, request: AnalyzeRequest, fields: Any) -> list[int]:
        """A chat's messages come from `fields`, which has all their keys."""
        given = [name for name in ("prompt", "chat", "input_token_ids") if getattr(request, name) is not None]
        if len(given) != 1:
            raise InvalidRequest(
                f"give exactly one of prompt, chat and input_token_ids, not {' and '.join(given) or 'none'}"
            )
        if request.chat is None and (unused := [name for name in _CHAT_FIELDS if getattr(request, name) is not None]):
            raise InvalidRequest(f"{unused[0]} goes with `chat`, not with `{given[0]}`")
        if request.prompt is not None:
            ids = self._bundle.prompter.prompt_ids(request.prompt, self.context)
        elif request.chat is not None:
            _within(request.chat, self._limits.max_chat_messages, "chat", "max_chat_messages")
            endings = (request.add_generation_prompt, request.continue_final_message)
            chat = Chat(fields["chat"], request.tools, request.chat_template_kwargs or {}, *endings)
            ids = self._bundle.prompter.chat_ids(chat, self.context)
        else:
            ids = request.input_token_ids or []
        if not ids:
            raise InvalidRequest(f"{given[0]} is empty: it has no tokens to read")
        return self._usable(ids, given[0])

    def _usable(self, ids: list[int], name: str) -> list[int]:
        if len(ids) > self.context:
            raise InvalidRequest(f"{name} has more tokens than the context limit of {self.context} (max_context)")
        self._require_real(ids, name)
        return ids

    def _require_real(self, ids: Iterable[int], name: str) -> None:
        for token_id in ids:
            if not self._bundle.prompter.vocabulary.is_real(token_id):
                size = self._bundle.manifest.tokenizer.vocabulary_size
                raise InvalidRequest(f"{name} has id {token_id}, which is none of this model's {size} real tokens")

    def _known_sites(self, sites: list[str]) -> list[str]:
        unique, known = list(dict.fromkeys(sites)), self._bundle.sites
        for site in unique:
            if site not in self._site_index:
                unbroken = self._bundle.manifest.sites[-1].order == len(known) - 1
                has = f"{known[0]} to {known[-1]}" if unbroken else ", ".join(known)
                raise UnsupportedSite(f"no site {brief(site)}; this bundle has {has}")
        return unique

    def _edits(self, intervention: Intervention) -> list[Edit]:
        other = [intervention.with_token_id] if isinstance(intervention, Swap) else []
        self._require_real([intervention.token_id, *other], "an intervention")
        _within(intervention.positions or [], self.context, "an intervention's positions", "max_context")
        if isinstance(intervention, Steer) and not abs(intervention.strength) <= _STRONGEST_STEER:
            raise InvalidRequest(
                f"strength {intervention.strength:g} is over the limit of {_STRONGEST_STEER:g} in size"
            )
        return edits_of(
            self._bundle, intervention, [self._site_index[s] for s in self._known_sites(intervention.sites)]
        )


def _within(items: Sized, limit: int, name: str, setting: str) -> None:
    if len(items) > limit:
        raise InvalidRequest(f"{name} has {len(items)} entries, over the limit of {limit} ({setting})")
