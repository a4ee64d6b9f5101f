"""The exporter's refusal of a model."""

from lensport.errors import LensportError


class UnsupportedModel(LensportError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"this model is not supported: {reason}")
