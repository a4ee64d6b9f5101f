"""The paths of a `blah-lens-http/1` server."""

from typing import Final

HEALTH: Final = "/healthz"
MANIFEST: Final = "/v1/lens/manifest"
ANALYZE: Final = "/v1/lens/analyze"
TOKENIZE: Final = "/v1/lens/tokenize"
TRANSCRIPT: Final = "/v1/lens/transcript"
ACTIVATIONS: Final = "/v1/lens/activations"
DECOMPOSE: Final = "/v1/lens/decompose"
DIRECTION: Final = "/v1/lens/direction"
ATTRIBUTE: Final = "/v1/lens/attribute"
ALERTS: Final = "/v1/lens/alerts"

# OpenAI's routes.
MODELS: Final = "/v1/models"
CHAT_COMPLETIONS: Final = "/v1/chat/completions"
COMPLETIONS: Final = "/v1/completions"
