"""The socket, and uvicorn on it."""

import logging
import socket
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from facekit.core.errors import FacekitError


def bind(host: str, port: int) -> socket.socket:
    """Take the port without listening yet, so that a taken one is refused before any model loads."""
    if not 0 <= port < 2**16:
        raise FacekitError(f"--port is {port}; it must be from 0 to 65535")
    # asyncio turns Nagle's delay off only if the protocol is stated.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FacekitError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_until_stopped(app: ASGIApp, listener: socket.socket) -> None:
    """SIGTERM or Ctrl-C closes the port and finishes the requests in hand."""
    # Its warnings quote bytes of the upload.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # An access log would hold the names of people who asked to be erased.
    config = uvicorn.Config(
        app, ws="none", log_level="error", access_log=False, proxy_headers=False, server_header=False
    )
    # When it has finished, uvicorn raises the signal again.
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
