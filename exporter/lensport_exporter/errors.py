"""The error with which the exporter refuses a model."""

from lensport.errors import LensportError


class UnsupportedModel(LensportError):
    """The model computes something that lensport can't export or fit faithfully."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"this model is not supported: {reason}")
