"""`Lens`, the object that Python code asks. It checks nothing itself: it writes a request, and a connection answers."""

import base64
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lensport.bundle.sites import Site, Sites
from lensport.client import patching
from lensport.client.activations import Activations
from lensport.client.analysis import Analysis
from lensport.client.controls import Controls, controls
from lensport.client.decoding import read_vectors
from lensport.client.fields import (
    AnyInput,
    Array,
    Chat,
    Concepts,
    Interventions,
    TokenLike,
    body_of,
    listed_pins,
    on_the_wire,
    warn_of_ignored,
)
from lensport.client.grid import Grid
from lensport.client.local import Local
from lensport.client.many import activations_of, grids_of
from lensport.client.patching_map import PatchingMap
from lensport.client.remote import Remote
from lensport.errors import InvalidRequest, brief
from lensport_schemas.attribution import Attribution, Head
from lensport_schemas.messages import Decomposition, PromptToken, TopToken
from lensport_schemas.requests import MODES, Mode

# What answers a lens's requests: a bundle in this process, or a server.
Connection = Local | Remote


class Lens:
    """An open model with its lenses, in this process or on a server. `lensport.open` makes one.

    Threads may share it, and their requests are batched. As a context manager, it closes itself at the end.

    A *site* is the output of one block, given by the block's number or by a name such as `"block.004.post"`. A negative
    number counts from the last site. Several sites are a list, a range, or a text such as `"4,8-11"`. A *token* is its
    id, or its exact text or bytes. The examples use `lens = lensport.open("artifacts/smollm2-demo")`.

    Args:
        backend: The connection to a bundle or a server, which `lensport.open` makes.
    """

    def __init__(self, backend: Connection) -> None:
        self._connection = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The bundle's description, as plain JSON values: its model, tokenizer, sites and lenses."""
        return self._connection.manifest()

    @property
    def sites(self) -> list[str]:
        """The names of the model's sites, from the first block to the last."""
        return [site["id"] for site in self.manifest["sites"]]

    @property
    def lenses(self) -> list[str]:
        """The names of the bundle's lenses, which `lens=` takes. The first is the default."""
        return [lens["name"] for lens in self.manifest.get("lensport", {}).get("lenses", [])] or ["jacobian"]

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
        modes: Sequence[Mode] | str = MODES,
        sites: Sites | None = None,
        filter_non_word_tokens: bool = False,
        pinned_token_ids: Sequence[TokenLike] | None = None,
        logprobs: bool = False,
        interventions: Interventions | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        lens: str | None = None,
        read_positions: Sequence[int] | None = None,
        read_from: int | None = None,
        probes: Array | None = None,
        stop: str | Sequence[str] | None = None,
        top_p: float | None = None,
        cache_salt: str | None = None,
        concepts: Concepts | None = None,
        concept_sites: Sites | None = None,
    ) -> Analysis:
        """Run the model on one input, generate, and read every position through the lenses.

        The input is exactly one of `prompt`, `chat` and `input_token_ids`. An argument that had no effect gives a
        warning.

        Args:
            prompt: A text. It gets the tokenizer's special tokens, and no chat template.
            chat: Messages, each with a `role` and a `content`, for the model's chat template.
            input_token_ids: Token ids, which are read exactly as they are.
            max_new_tokens: The most tokens to generate. With 0, only the input is read.
            temperature: The sampling temperature. 0 always takes the likeliest token.
            seed: Makes sampling repeat. By default it is random, and `meta.seed` reports it.
            top_k: How many top tokens each readout lists. It does not affect sampling.
            modes: `"jacobian"` for the bundle's lens, `"logit"` for the logit lens, or both.
            sites: The sites to read, in the order of the results. By default, all that the lens has. `[]` reads none.
            filter_non_word_tokens: Whether the top tokens are only whole, ordinary tokens with a letter or a digit.
            pinned_token_ids: Tokens whose logit and rank every readout reports, however low they rank.
            logprobs: Whether each top token and pin also gets its log-probability.
            interventions: Edits of the residuals, applied in order. Each is a dictionary such as
                `{"kind": "ablate", "sites": "8-24", "token_id": " Paris"}`, or a type of `lensport_schemas.requests`.
            tools: Descriptions of tools, for the chat template.
            chat_template_kwargs: More variables for the chat template, such as `{"enable_thinking": False}`.
            add_generation_prompt: Whether to open an assistant's turn at the end. By default, the last role decides.
            continue_final_message: Whether to leave the chat's last message open. By default, an assistant's is.
            lens: The one of `lenses` that the `jacobian` mode and tokens' directions use. By default, the first.
            read_positions: Read only these positions. A negative one counts from the end of the input.
            read_from: Read only this position and the later ones. A negative one counts from the end of the input.
            probes: Vectors `[probes, width]`, whose dot products with each residual that is read are reported.
            stop: A text, or several, at which generation ends. The completion leaves it out.
            top_p: Sample only among the fewest likeliest tokens whose probabilities add up to this.
            cache_salt: Any text. Requests share a cached prefix only if they have the same one.
            concepts: What to score in each cell: a list of words, phrases or `Concept`s, a dictionary from each
                concept's name to its terms, or the `Path` of a concept file.
            concept_sites: The sites at which concepts are scored. By default `sites`, or all if that is `[]`.

        Returns:
            The stream of results. Iterate over it, or `collect()` it into a `Grid`.

        Raises:
            LensportError: The request was refused. The message names the cause.

        Examples:
            >>> lens.analyze("The capital of France is the city of", max_new_tokens=1).collect().completion
            ' Paris'
        """
        pinned_token_ids = None if pinned_token_ids is None else listed_pins(pinned_token_ids)
        # Every argument is the request's field of the same name, and there are no other locals yet.
        body = self._body(**{name: value for name, value in locals().items() if name != "self"})
        request = json.loads(body)
        pins = zip(pinned_token_ids or [], request.get("pinned_token_ids", []), strict=True)
        pin_ids = {pin.encode() if isinstance(pin, str) else pin: i for pin, i in pins if isinstance(pin, str | bytes)}
        analysis = Analysis(request, self._connection.messages(body), pin_ids=pin_ids)
        warn_of_ignored(analysis.meta.ignored)
        return analysis

    def analyze_many(self, inputs: Iterable[AnyInput], **fields: Any) -> Iterator[Grid]:
        """Analyze many inputs, which share the model's steps.

        A request that fails for a passing reason, such as a full server, is sent again. Closing or dropping the
        iterator stops the requests that are in flight.

        Args:
            inputs: Each is a prompt, a chat, or a dictionary of `analyze`'s arguments. They are taken only as they are
                needed, so there may be no end to them. Of a table, give one column.
            **fields: Arguments of `analyze` for every input. An input's own dictionary overrides them.

        Returns:
            An iterator of each input's `Grid`, in the order of the inputs.

        Examples:
            >>> prompts = [f"The capital of {country} is the city of" for country in ("France", "Italy")]
            >>> [grid.completion for grid in lens.analyze_many(prompts, max_new_tokens=1, sites=[])]
            [' Paris', ' Rome']
        """
        return grids_of(self, inputs, fields, threading.Event())

    def activations(
        self,
        prompt: str | None = None,
        *,
        sites: Sites | None = None,
        read_positions: Sequence[int] | None = None,
        **fields: Any,
    ) -> Activations:
        """Get the vectors that the lenses read: one input's residuals, and their projections by J.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            sites: The sites to read. By default, all that the lens has.
            read_positions: The positions to read. By default, all. A negative one counts from the end.
            **fields: `chat` with its options, `input_token_ids`, `interventions`, `lens`, `read_from` and
                `cache_salt`, as for `analyze`.

        Examples:
            >>> lens.activations("The capital of France is", sites=[8, 24]).residuals.shape
            (5, 2, 576)
        """
        body = self._body(prompt=prompt, sites=sites, read_positions=read_positions, **fields)
        found = self._connection.activations(body)
        warn_of_ignored(found.meta.ignored)
        return Activations(found.token_ids, found.meta.sites, found.residuals, found.projections, found.positions)

    def activations_many(self, inputs: Iterable[AnyInput], **fields: Any) -> Iterator[Activations]:
        """Get the activations of many inputs, which share the model's steps as those of `analyze_many` do.

        It works only so far ahead that the results that you have not yet taken hold about half a gigabyte.

        Args:
            inputs: Each is a prompt, a chat, or a dictionary of the arguments of `activations`.
            **fields: Arguments of `activations` for every input. An input's own dictionary overrides them.

        Returns:
            An iterator of each input's `Activations`, in the order of the inputs.

        Examples:
            >>> found = lens.activations_many(["I am glad", "I am very sad"], sites=15, read_positions=[-1])
            >>> np.concatenate([each.residuals for each in found]).shape  # [inputs, sites, width]
            (2, 1, 576)
        """
        return activations_of(self, inputs, fields, threading.Event())

    def decompose(
        self, prompt: str | None = None, *, site: Site, position: int = -1, k: int = 25, **fields: Any
    ) -> Decomposition:
        """Write one residual as a weighted sum of a few tokens, each chosen for what the others leave unexplained.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            site: The residual's site.
            position: The residual's position. A negative one counts from the end.
            k: The most tokens to use.
            **fields: `chat` with its options, `input_token_ids`, `interventions`, `lens` and `cache_salt`, as for
                `analyze`.

        Returns:
            The `tokens` with their weights, and the `share` of the residual's squared length that lies in their span.
        """
        found = self._connection.decompose(self._body(prompt=prompt, site=site, position=position, k=k, **fields))
        warn_of_ignored(found.ignored)
        return found

    def attribute(
        self,
        prompt: str | None = None,
        *,
        site: Site,
        token_id: TokenLike,
        position: int = -1,
        mode: Mode = "jacobian",
        read_heads: Sequence[Head | tuple[int, int]] = (),
        top_heads: int = 0,
        top_k: int = 8,
        **fields: Any,
    ) -> Attribution:
        """Split a lens's logit into what each layer, head and source token adds.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            site: The site that is read.
            token_id: The token whose logit is explained: its id, or its exact text or bytes.
            position: The position that is read. A negative one counts from the end.
            mode: `"jacobian"` for the bundle's lens, or `"logit"` for the logit lens.
            read_heads: Heads whose outputs are read through the lens, each as `(block, head)`.
            top_heads: How many further heads to read: those with the largest values, of either sign.
            top_k: How many top tokens each head's reading has.
            **fields: `chat` with its options, `input_token_ids`, `lens` and `cache_salt`, as for `analyze`.

        Returns:
            The `logit`, the `parts` that add up to it before any soft cap, and the `head_readings`.
        """
        heads = [Head(*each) if isinstance(each, tuple | list) and len(each) == 2 else each for each in read_heads]
        fields |= {"position": position, "mode": mode, "read_heads": heads, "top_heads": top_heads, "top_k": top_k}
        found = self._connection.attribute(self._body(prompt=prompt, site=site, token_id=token_id, **fields))
        warn_of_ignored(found.ignored)
        return found

    def trace(
        self,
        clean: AnyInput,
        corrupted: AnyInput,
        target: TokenLike | None = None,
        versus: TokenLike | None = None,
        *,
        sites: Sites | None = None,
        positions: Sequence[int] | None = None,
        cache_salt: str | None = None,
        progress: bool = True,
    ) -> PatchingMap:
        """Patch each residual of one prompt's run into another's, and map how much of the answer each one restores.

        Args:
            clean: The input from whose run the residuals are taken: a prompt, a chat, or `analyze`'s input fields.
            corrupted: The input into whose run they are patched. If its length differs, it must end as `clean` does.
            target: The next token whose log-probability is measured. By default it is the clean run's likeliest
                token, and `versus` is the corrupted run's.
            versus: A second token. With it, the measure is the target's logit minus this token's.
            sites: The sites to patch, or None for all.
            positions: The corrupted input's positions to patch, or None for all. A negative one counts from the end.
            cache_salt: As in `analyze`.
            progress: Whether to show progress on standard error.
        """
        return patching.trace(
            self,
            clean,
            corrupted,
            target=target,
            versus=versus,
            sites=sites,
            positions=positions,
            cache_salt=cache_salt,
            progress=progress,
        )

    def controls(
        self,
        prompt: str | None = None,
        *,
        interventions: Interventions,
        count: int = 20,
        seed: int = 0,
        target: TokenLike | None = None,
        versus: TokenLike | None = None,
        progress: bool = True,
        **fields: Any,
    ) -> Controls:
        """Compare an edit's effect on the next token with those of random edits of the same size.

        Args:
            prompt: The text to read, unless `fields` give the input.
            interventions: The real edit, as in `analyze`. Each control repeats all of them in random directions.
            count: The number of controls.
            seed: Chooses the random directions.
            target: The next token whose log-probability is measured. By default it is the unedited run's likeliest.
            versus: A second token. With it, the measure is the target's logit minus this token's.
            progress: Whether to show progress on standard error.
            **fields: `analyze`'s fields for the input, and its `lens` and `cache_salt`.
        """
        given = fields | {"prompt": prompt}
        return controls(
            self, given, list(interventions), count=count, seed=seed, target=target, versus=versus, progress=progress
        )

    def direction(self, token: TokenLike, site: Site, *, lens: str | None = None) -> NDArray[np.float32]:
        """Get a token's direction at a site: the unit vector along which `steer`, `ablate` and `swap` edit it.

        Args:
            token: The token's id, or its exact text or bytes.
            site: The site.
            lens: The lens whose J carries the token's row of the unembedding back to the site. By default, the first.

        Returns:
            The vector, `[width]`.

        Examples:
            >>> lens.direction(" Paris", 24).shape
            (576,)
        """
        found = self._connection.direction(self._body(token_id=token, site=site, lens=lens))
        return np.array(found.vector, np.float32)

    def decode(self, vectors: Array, site: Site, *, mode: Mode = "jacobian", **fields: Any) -> list[list[TopToken]]:
        """Read your own vectors through a lens, as if each were a residual at a site.

        Args:
            vectors: `[count, width]`, or one vector `[width]`.
            site: The site whose lens reads them.
            mode: `"jacobian"` for the bundle's lens, or `"logit"` for the logit lens.
            **fields: `top_k`, `lens`, `logprobs`, `filter_non_word_tokens` and `pinned_token_ids`, as for `analyze`.

        Returns:
            For each vector, its top tokens, best first. Any pins follow them, with their ranks in the whole vocabulary.

        Examples:
            >>> found = lens.activations("The capital of France is the city of", sites=-1, read_positions=[-1])
            >>> (tokens,) = lens.decode(found.residuals.squeeze(), -1, top_k=1)
            >>> tokens[0].text
            ' Paris'
        """
        return read_vectors(self, vectors, site, mode, fields)

    def tokenize(self, text: str | None = None, **fields: Any) -> list[PromptToken]:
        """Split a text into tokens, or get the tokens that `analyze` would read for an input.

        Args:
            text: A text, to which no special tokens are added.
            **fields: In place of `text`, an input as for `analyze`: `prompt`, `chat` with its options, or
                `input_token_ids`.

        Examples:
            >>> [token.text for token in lens.tokenize("The Louvre")]
            ['The', ' Lou', 'vre']
        """
        return self._connection.tokenize(self._body(text=text, **fields)).tokens

    def token_id(self, text: str | bytes) -> int:
        """Get the id of the one token that is spelled exactly so.

        Args:
            text: The token's text, or its bytes if it is only part of a character. Most words start with a space.

        Raises:
            LensportError: No single token is spelled so. The message shows how the text splits.

        Examples:
            >>> lens.token_id(" the")
            260
        """
        if isinstance(text, bytes):
            found = self._connection.tokenize(self._body(text="", bytes_base64=base64.b64encode(text).decode()))
        else:
            found = self._connection.tokenize(self._body(text=text))
        # An older server only splits text, and SentencePiece then puts a space before it.
        pieces = [token.text for token in found.tokens]
        token = found.token or (found.tokens[-1] if pieces in ([text], [" ", text]) else None)
        if token is None:
            raise InvalidRequest(f"{brief(text)} is not one token" + (f" but {brief(pieces, 200)}" if pieces else ""))
        return token.id

    def close(self) -> None:
        """Stop the model's engine, or close the connections to the server. Later requests are refused."""
        self._connection.close()

    def _body(self, **fields: Any) -> bytes:
        """Write a request's JSON, with sites as names and tokens as ids."""
        return body_of(on_the_wire(fields, lambda: self.sites, self.token_id))


def connection_of(lens: Lens) -> Connection:
    """Give a lens's connection to the rest of lensport, which may use more than the public interface."""
    return lens._connection
