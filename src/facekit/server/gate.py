"""What every request passes first, so that a refusal costs no upload and no place in the queue."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from facekit.server.access import Access
from facekit.server.limits import Limits
from facekit.server.metrics import Metrics

# These tell nothing of anybody, so they need no token.
PUBLIC = ("/", "/health", "/openapi.json")
# These answer however full the queue is.
UNQUEUED = (*PUBLIC, "/metrics")
_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


class Gate:
    def __init__(self, app: ASGIApp, access: Access, limits: Limits, metrics: Metrics) -> None:
        self.app, self.access, self.limits, self.metrics = app, access, limits, metrics
        self._in_hand = 0
        metrics.queue.set_function(lambda: self._in_hand)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def answer(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *_HEADERS]
            await send(message)

        try:
            await self._serve(scope, receive, answer)
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, answer)
        finally:
            operation = scope["route"].name if "route" in scope else "none"
            self.metrics.requests.labels(operation, status).inc()
            self.metrics.seconds.labels(operation).observe(time.perf_counter() - start)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        self.access.check_sender(headers)
        if path not in PUBLIC:
            self.access.check_token(headers, changes_gallery=path == "/enroll" or scope["method"] == "DELETE")
        self._check_size(int(headers.get("content-length", 0)))
        if path in UNQUEUED:
            return await self.app(scope, receive, send)
        if scope["query_string"]:
            # Ignoring `?threshold=0.6` would answer another question than the one asked.
            raise HTTPException(400, "send options as form fields, not in the URL")
        if self._in_hand >= self.limits.queue:
            raise HTTPException(503, f"the queue of {self.limits.queue} requests is full", {"Retry-After": "1"})
        self._in_hand += 1
        try:
            await self.app(scope, self._limited(receive), send)
        finally:
            self._in_hand -= 1

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_megabytes * 1e6:
            raise HTTPException(413, f"the request is over the limit of {self.limits.body_megabytes:g} MB")

    def _limited(self, receive: Receive) -> Receive:
        """A chunked body declares no length, and any body may stall."""
        size, deadline = 0, asyncio.get_running_loop().time() + self.limits.upload_seconds

        async def limited() -> Message:
            nonlocal size
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                reason = f"the upload took more than {self.limits.upload_seconds:g} seconds"
                raise HTTPException(408, reason, {"Connection": "close"}) from None
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return limited
