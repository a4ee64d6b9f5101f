"""Check the bearer token on the routes that need it."""

import hashlib
import hmac

import falcon

from lensport.errors import Unauthorized


class Access:
    """Checks requests for the server's bearer token. With no token, every request passes."""

    def __init__(self, token: str | None) -> None:
        self._expected = None if token is None else _hashed(token)

    @property
    def required(self) -> bool:
        return self._expected is not None

    def check(self, request: falcon.Request) -> None:
        """Raise `Unauthorized` unless the request has the token. The comparison takes constant time."""
        if self._expected is None:
            return
        scheme, _, token = (request.auth or "").partition(" ")
        if not (hmac.compare_digest(_hashed(token.strip()), self._expected) and scheme.lower() == "bearer"):
            raise Unauthorized("this server needs the header `Authorization: Bearer TOKEN`, with its token")


def _hashed(token: str) -> bytes:
    """A token's hash. Hashes all have one length, so the time to compare two reveals nothing of the token's length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
