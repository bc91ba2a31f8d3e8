"""Who may ask: tokens, host names and origins."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException

from facekit.core.errors import FacekitError

TOKEN, ADMIN_TOKEN = "FACEKIT_TOKEN", "FACEKIT_ADMIN_TOKEN"
LEAST_TOKEN_LENGTH = 16
_MAKE_ONE = "`openssl rand -hex 16` makes one"


@dataclass(frozen=True)
class Access:
    # The address that the server listens on, as the user gave it.
    host: str = "127.0.0.1"
    # Further names by which clients, or a proxy, call the server.
    names: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False)
    # Needed to change the gallery, and good for everything else too.
    admin_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for variable, token in ((TOKEN, self.token), (ADMIN_TOKEN, self.admin_token)):
            if token is not None and not re.fullmatch(rf"[!-~]{{{LEAST_TOKEN_LENGTH},}}", token):
                raise FacekitError(
                    f"{variable} must be at least {LEAST_TOKEN_LENGTH} ASCII characters with no spaces; {_MAKE_ONE}"
                )
        if self.token and self.token == self.admin_token:
            raise FacekitError(f"{TOKEN} and {ADMIN_TOKEN} are the same, so every client could change the gallery")
        for name in self.names:
            if _host_name(name) != name.lower().strip("[]"):
                raise FacekitError(f"{name!r} is not a host name; give it with no scheme or port")
        for name in (self.host, *self.names):
            if not self.token and not _is_loopback(name):
                raise FacekitError(f"serving as {name!r} lets other machines in, so it needs {TOKEN}; {_MAKE_ONE}")

    def check_sender(self, headers: Mapping[str, str]) -> None:
        """Keep out web pages, which a browser lets send requests to any address, loopback included."""
        host = headers.get("host", "")
        if not self._answers_to(_host_name(host)):
            raise HTTPException(421, "this server does not answer to that host name; `--allow-host` adds one")
        own_origins = (None, f"http://{host}", f"https://{host}")
        if headers.get("origin") not in own_origins or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise HTTPException(403, "requests from web pages of another origin are refused")

    def check_token(self, headers: Mapping[str, str], changes_gallery: bool) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")

        def holds(token: str | None) -> bool:
            return bool(token and scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode()))

        needs_admin = changes_gallery and self.admin_token
        if holds(self.admin_token) or (not needs_admin and (not self.token or holds(self.token))):
            return
        if holds(self.token):
            raise HTTPException(403, f"changing the gallery needs the token in {ADMIN_TOKEN}")
        raise HTTPException(
            401, "send a valid token as `Authorization: Bearer TOKEN`", headers={"WWW-Authenticate": "Bearer"}
        )

    def _answers_to(self, name: str) -> bool:
        if _is_loopback(name) or (name and name in (own.lower().strip("[]") for own in (self.host, *self.names))):
            return True
        # A page can point a name of its own at this server, but cannot make an address its origin.
        return not _is_loopback(self.host) and (_address(name) is not None or name == socket.gethostname().lower())


def _host_name(host: str) -> str:
    """A Host header without its port. Empty if it is malformed."""
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name.lower() == "localhost" or bool((address := _address(name)) and address.is_loopback)
