"""A server's options. Each can also come from a `LENSPORT_*` variable."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from lensport.backend.backend import DecoderName, ProviderName
from lensport.errors import LensportError, brief
from lensport.service.limits import Limits

_ORIGIN = r"https?://[^/\s]+"


@dataclass(frozen=True, kw_only=True)
class Settings(Limits):
    """The options of `serve`. `options.py` describes each of them."""

    provider: ProviderName = "auto"
    decoder: DecoderName = "auto"
    device_id: int = 0
    threads: int | None = None
    screening: bool = True
    low_memory: bool | None = None
    prefix_cache: bool = True
    revision: str | None = None
    digest: str | None = None
    max_running: int = 8
    max_waiting: int = 16
    max_connections: int = 512
    max_choices: int = 128
    max_logprobs: int = 10**6
    stall_timeout: float = 30.0
    heartbeat: float = 10.0
    drain_timeout: float = 25.0
    token: str | None = field(default=None, repr=False)
    token_file: str | None = None
    cors_origin: tuple[str, ...] = ()
    public_url: str | None = None
    errors_as_200: bool = False
    monitor: Path | None = None
    monitor_lens: str | None = None
    keep_alerts: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        least = {
            "threads": 1,
            "max_running": 1,
            "max_waiting": 0,
            "device_id": 0,
            "max_connections": 1,
            "max_choices": 1,
            "keep_alerts": 0,
            "drain_timeout": 0,
            "stall_timeout": 1e-3,
            "heartbeat": 1e-3,
        }
        for name, floor in least.items():
            if (value := getattr(self, name)) is not None and not floor <= value <= 10**6:
                raise LensportError(f"{name} can't be {value}")
        if self.max_logprobs < 0:
            raise LensportError(f"max_logprobs can't be {self.max_logprobs}")
        for name in ("keep_alerts", "monitor_lens"):
            if getattr(self, name) and self.monitor is None:
                raise LensportError(f"{name} has no effect without a monitor; give a concept file as --monitor")
        given = [self.cors_origin] if isinstance(self.cors_origin, str) else self.cors_origin
        object.__setattr__(self, "cors_origin", tuple(" ".join(given).replace(",", " ").split()))
        for origin in self.cors_origin:
            if not re.fullmatch(_ORIGIN, origin):
                raise LensportError(f"cors_origin must name an origin like https://example.org, not {brief(origin)}")
        if self.public_url is not None and not re.fullmatch(_ORIGIN + r"\S*", self.public_url):
            raise LensportError(f"public_url must start with http:// or https://, unlike {brief(self.public_url)}")

    def bearer_token(self) -> str | None:
        """The access token, or None. An empty one is refused, so that a server is never left open by mistake."""
        token = self.token if self.token_file is None else Path(self.token_file).read_text("utf-8-sig", "replace")
        if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
            raise LensportError(
                f"the token in {self.token_file or 'LENSPORT_TOKEN'} must be visible ASCII, and not empty"
            )
        return token and token.strip()
