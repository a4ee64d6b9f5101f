"""`lensport.open`, and the lens that it gives."""

import base64
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.backend.device import Provider
from lensport.bundle.folder import open_bundle
from lensport.client.analysis import Analysis
from lensport.client.local import Local
from lensport.client.remote import Remote
from lensport.errors import BadBundle, InvalidRequest, LensportError, brief
from lensport.service.limits import NO_LIMITS
from lensport.service.service import EngineOptions, start_service
from lensport_schemas.messages import PromptToken
from lensport_schemas.requests import MODES, ChatMessage, Intervention, Mode

Chat = Sequence[ChatMessage | Mapping[str, Any]]
Interventions = Sequence[Intervention | Mapping[str, Any]]
_LOCAL_JOBS = 64


@dataclass(frozen=True, slots=True)
class Activations:
    """`residuals` are block outputs, and `projections` are those carried by J: `[positions, sites, width]`."""

    token_ids: NDArray[np.int64]
    sites: list[str]
    residuals: NDArray[np.float32]
    projections: NDArray[np.float32]


class Lens:
    """A bundle or a server, from `lensport.open`. Threads may share it, and their requests are batched."""

    def __init__(self, backend: Local | Remote) -> None:
        self._backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self._backend.manifest()

    @property
    def sites(self) -> list[str]:
        return [site["id"] for site in self.manifest["sites"]]

    def analyze(
        self,
        prompt: str | None = None,
        *,
        chat: Chat | None = None,
        input_token_ids: Sequence[int] | None = None,
        max_new_tokens: int = 64,
        temperature: float = 0,
        seed: int | None = None,
        top_k: int = 8,
        modes: Sequence[Mode] = MODES,
        sites: Sequence[str] | None = None,
        filter_non_word_tokens: bool = False,
        pinned_token_ids: Sequence[int] | None = None,
        logprobs: bool = False,
        interventions: Interventions | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> Analysis:
        """Read a prompt and generate. The arguments are the protocol's request fields."""
        body = _body(
            prompt=prompt,
            chat=chat,
            input_token_ids=input_token_ids,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            top_k=top_k,
            modes=modes,
            sites=sites,
            filter_non_word_tokens=filter_non_word_tokens,
            pinned_token_ids=pinned_token_ids,
            logprobs=logprobs,
            interventions=interventions,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return Analysis(json.loads(body), self._backend.messages(body))

    def activations(
        self,
        prompt: str | None = None,
        *,
        chat: Chat | None = None,
        input_token_ids: Sequence[int] | None = None,
        interventions: Interventions | None = None,
    ) -> Activations:
        """The raw vectors at every site and position of the input. Only a local bundle has them."""
        if not isinstance(self._backend, Local):
            raise LensportError("a server does not send activations; open the bundle itself")
        body = _body(prompt=prompt, chat=chat, input_token_ids=input_token_ids, interventions=interventions)
        token_ids, residuals, projections = self._backend.activations(body)
        return Activations(np.array(token_ids, np.int64), self.sites, residuals, projections)

    def tokenize(self, text: str) -> list[PromptToken]:
        """With no special tokens added."""
        return self._backend.tokenize(_body(text=text)).tokens

    def token_id(self, text: str | bytes) -> int:
        """The id of the token with exactly this text, or these bytes. Most words start with a space."""
        if isinstance(text, bytes):
            found = self._backend.tokenize(_body(text="", bytes_base64=base64.b64encode(text).decode()))
        else:
            found = self._backend.tokenize(_body(text=text))
        # An older server only splits text, and SentencePiece then puts a space before it.
        pieces = [token.text for token in found.tokens]
        token = found.token or (found.tokens[-1] if pieces in ([text], [" ", text]) else None)
        if token is None:
            raise InvalidRequest(f"{brief(text)} is not one token" + (f" but {brief(pieces, 200)}" if pieces else ""))
        return token.id

    def close(self) -> None:
        self._backend.close()


def open(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    digest: str | None = None,
    token: str | None = None,
    provider: Provider = "auto",
    threads: int | None = None,
    screening: bool = True,
    device_id: int = 0,
    max_context: int | None = None,
) -> Lens:
    """Open a bundle's folder, a Hub `repo@revision`, or a server's URL.

    `revision` (the model's commit) and `digest` refuse any other bundle. `token`, or else `LENSPORT_TOKEN`,
    is for a server. The other options are for a bundle. On a GPU, a `max_context` below the model's own leaves
    room for more requests at once.
    """
    if not str(source).startswith(("http://", "https://")):
        bundle = open_bundle(source, revision=revision, digest=digest)
        limits = NO_LIMITS if max_context is None else replace(NO_LIMITS, max_context=max_context)
        options = EngineOptions(
            provider=provider, device_id=device_id, threads=threads, screening=screening, max_running=_LOCAL_JOBS
        )
        service = start_service(bundle, limits, options)
        for warning in service.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return Lens(Local(service))
    lens = Lens(Remote(str(source), token or os.environ.get("LENSPORT_TOKEN")))
    serving = lens.manifest.get("lensport", {}).get("serving") or {}
    for pinned, found in (
        (revision, lens.manifest.get("model", {}).get("revision")),
        (digest, serving.get("digest")),
    ):
        if pinned is not None and pinned.removeprefix("sha256:") != str(found).removeprefix("sha256:"):
            raise BadBundle(f"{source} serves {found}, not the pinned {brief(pinned)}")
    return lens


def _body(**fields: object) -> bytes:
    for name, value in fields.items():
        try:
            json.dumps(value, default=_plain, allow_nan=False)
        except ValueError:
            raise InvalidRequest(f"{name} must be finite") from None
    return json.dumps({name: value for name, value in fields.items() if value is not None}, default=_plain).encode()


def _plain(value: object) -> object:
    """What `json` does not know, in a form that it does."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=_plain)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise InvalidRequest(f"{brief(value)} can't be sent as JSON")
