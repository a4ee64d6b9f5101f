"""Attribution, which splits one logit of a lens into parts.

These are the request and the answer of `POST /v1/lens/attribute`, and the manifest's description of its graph.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from lensport_schemas.descriptions import doc
from lensport_schemas.messages import NamedToken, PromptToken, TopToken
from lensport_schemas.requests import Input, Mode, Natural, Position, Positive

PartKind = Literal["embedding", "attention", "recurrent", "mlp", "constant", "block"]


class Head(Struct, frozen=True):
    """One head of an attention layer or a recurrent layer."""

    block: Annotated[Natural, doc("The index of the head's block, from 0.")]
    head: Annotated[Natural, doc("The head's index within its block, from 0.")]


class AttributeRequest(Input, frozen=True, kw_only=True):
    """An input, and the logit to explain: that of one token, as a lens reads it at one site and position."""

    site: Annotated[str, doc("The site that is read, such as `block.023.post`.")]
    token_id: Annotated[Natural, doc("The token whose logit is explained.")]
    position: Annotated[Position, doc("The position that is read. A negative one counts from the input's end.")] = -1
    mode: Annotated[Mode, doc("`jacobian` reads the site through J, and `logit` reads it as it is.")] = "jacobian"
    lens: Annotated[str | None, doc("The name of one of the bundle's lenses. Null means its first.")] = None
    cache_salt: Annotated[
        Annotated[str, Meta(max_length=256)] | None,
        doc("As in `analyze`. Only the split by blocks uses the prefix cache."),
    ] = None
    read_heads: Annotated[
        list[Head], doc("Heads to look at closely. Each gets an entry in the answer's `head_readings`.")
    ] = field(default_factory=list)
    top_heads: Annotated[
        Natural, doc("How many further heads get such an entry: those with the largest values, of either sign.")
    ] = 0
    top_k: Annotated[Positive, doc("How many top tokens each entry of `head_readings` has.")] = 8


class Part(Struct, frozen=True):
    """What one piece of the model adds directly to the logit."""

    kind: Annotated[
        PartKind,
        doc(
            "What the piece is. An `embedding` with a block is that block's per-layer embedding, as in "
            "Gemma 4. A `constant` with a block is the bias of that block's attention, and the one without is that of "
            "the lens, the final norm and the unembedding. A `block` is all that was added since the site before, and "
            "the first includes the embedding."
        ),
    ]
    block: Annotated[Natural | None, doc("The index of the piece's block, or null if it is in none.")]
    value: Annotated[float, doc("What the piece adds to the logit.")]
    heads: Annotated[
        list[float] | None, doc("For a layer with heads, what each head adds. These add up to `value`. Otherwise null.")
    ] = None
    sources: Annotated[
        list[float] | None,
        doc(
            "For attention, what the layer brings from each position, from 0 up to the one that is read. "
            "These add up to `value`. Otherwise null."
        ),
    ] = None


class HeadReading(Struct, frozen=True):
    """One head in detail: where it looks, and what its output says through the lens."""

    block: Annotated[Natural, doc("The index of the head's block, from 0.")]
    head: Annotated[Natural, doc("The head's index within its block, from 0.")]
    value: Annotated[float, doc("What the head adds to the logit that is explained.")]
    top: Annotated[
        list[TopToken],
        doc("The tokens whose logits the head raises most. Each `logit` is what it adds to that token's."),
    ]
    attention: Annotated[
        list[float] | None, doc("The head's attention weight on each position, or null for a recurrent layer's head.")
    ] = None
    sources: Annotated[
        list[float] | None, doc("What the head brings from each position, or null for a recurrent layer's head.")
    ] = None


class Attribution(Struct, frozen=True, kw_only=True):
    """A lens's logit, split exactly into the direct effects of the model's pieces."""

    site: Annotated[str, doc("The site that was read.")]
    position: Annotated[Natural, doc("The position that was read, counted from 0.")]
    mode: Annotated[Mode, doc("The mode in which the site was read.")]
    lens: Annotated[str, doc("The name of the lens that was used.")]
    token: Annotated[NamedToken, doc("The token whose logit is explained.")]
    logit: Annotated[float, doc("The token's logit, as `analyze` gives it.")]
    uncapped_logit: Annotated[
        float, doc("The logit before any soft cap, to which the parts add up. Most models have no such cap.")
    ]
    parts: Annotated[
        list[Part], doc("The parts, in the model's order. A bundle with no attribution graph splits only by `block`.")
    ]
    head_readings: Annotated[
        list[HeadReading],
        doc("The request's `read_heads` in their order, and then its `top_heads`, the largest first."),
    ]
    tokens: Annotated[list[PromptToken], doc("The input's tokens up to the one that was read, which `sources` follow.")]
    bundle_digest: Annotated[str, doc("The digest of the bundle that answered.")]
    ignored: Annotated[list[str], doc("The paths of the request's fields that had no effect.")]


class ResidualTerm(Struct, frozen=True):
    """One of the vectors whose sum is the residual."""

    kind: Annotated[PartKind, doc("What gives the vector, as in a part of an attribution.")]
    block: Annotated[Natural | None, doc("The block that adds it, or null for the embedding.")]
    heads: Annotated[Natural, doc("How many heads it is split into, or 0 if it is given whole.")] = 0


class AttributionGraph(Struct, frozen=True):
    """How a model's residual adds up, and so what `attribution.onnx` gives."""

    terms: Annotated[list[ResidualTerm], doc("The terms, in the model's order.")]
    carries: Annotated[
        list[float], doc("For each block, the factor by which its input reaches its output. It is 1 in most models.")
    ]
