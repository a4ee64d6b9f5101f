"""What a model's config alone rules out, so that it is refused before gigabytes of weights are fetched."""

from typing import Any

import transformers

from lensport_exporter.errors import UnsupportedModel


def check_config(config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if "auto_map" in config else "is unknown to transformers"
        raise UnsupportedModel(f"its type {kind!r} {cause}")
    if config.get("quantization_config"):
        raise UnsupportedModel("its weights are quantized; export the original checkpoint")
    if config.get("is_encoder_decoder"):
        raise UnsupportedModel(f"{kind} is an encoder-decoder, and a lens reads a decoder-only model")
