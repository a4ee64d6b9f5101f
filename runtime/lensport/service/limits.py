"""The limits on what one request may ask for."""

from collections.abc import Sized
from dataclasses import dataclass

from lensport.errors import InvalidRequest, LensportError

_MAY_BE_ZERO = (
    *("max_pins", "max_interventions", "max_vectors", "max_probes", "max_atoms", "max_activation_bytes"),
    *("max_concepts", "max_terms", "max_passage_tokens", "max_head_readings"),
)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A server's limits on one request. `max_context` is a ceiling: the model's context applies if it is shorter."""

    max_body_bytes: int = 4 * 2**20
    max_json_depth: int = 32
    max_context: int = 8192
    max_chat_messages: int = 256
    max_top_k: int = 256
    max_pins: int = 256
    max_interventions: int = 16
    max_vectors: int = 256
    max_probes: int = 64
    max_concepts: int = 64
    max_terms: int = 128
    max_term_length: int = 64
    max_passage_tokens: int = 16384
    max_atoms: int = 64
    max_head_readings: int = 64
    max_activation_bytes: int = 64 * 2**20

    def __post_init__(self) -> None:
        for name in Limits.__dataclass_fields__:
            if getattr(self, name) < (0 if name in _MAY_BE_ZERO else 1):
                raise LensportError(f"{name} can't be {getattr(self, name)}")


# A caller's own process needs no guarding, so only the model's context bounds a request.
NO_LIMITS = Limits(**dict.fromkeys(Limits.__dataclass_fields__, 2**40))


def require_within(items: Sized, limit: int, name: str, setting: str) -> None:
    """Refuse a list of more than `limit` items. The error names the field, and the `setting` that raises the limit."""
    if len(items) > limit:
        raise InvalidRequest(f"{name} has {len(items)} entries, over the limit of {limit} ({setting})")
