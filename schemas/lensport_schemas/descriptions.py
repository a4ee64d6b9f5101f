"""Descriptions of fields. They reach the JSON Schemas, the OpenAPI document and the manual's reference."""

from msgspec import Meta


def doc(description: str) -> Meta:
    """Describe a field, as in `top_k: Annotated[int, doc("How many tokens to list.")]`."""
    return Meta(description=description)
