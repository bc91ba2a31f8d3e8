"""The application: its operations, its own pages, and the status of each kind of error."""

import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import jinja2
import prometheus_client
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from starlette.formparsers import MultiPartParser

from facekit.core.errors import FacekitError, GalleryError, TooLargeError
from facekit.gallery.gallery import Gallery
from facekit.inference.pipeline import Pipeline
from facekit.server import messages
from facekit.server.access import Access
from facekit.server.gate import PUBLIC, Gate
from facekit.server.limits import Limits
from facekit.server.metrics import Metrics
from facekit.server.operations import Operations

log = logging.getLogger(__name__)

API_VERSION = "1"
_PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"


def create_app(pipeline: Pipeline, gallery: Gallery | None, access: Access, limits: Limits) -> FastAPI:
    """`pipeline`, and the gallery's, should be one for `workers`."""
    # Starlette moves an upload to a temporary file once it is larger than this. 0 is never.
    MultiPartParser.spool_max_size = 0
    workers, metrics = ThreadPoolExecutor(pipeline.compute.threads), Metrics()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with workers:
            yield

    app = FastAPI(
        title="facekit",
        version=API_VERSION,
        description=(
            f"Photos come as multipart uploads, and are not kept. A request may hold {limits.body_megabytes:g} MB and "
            f"a photo {limits.megapixels:g} megapixels; past either, the answer is 413. With {limits.queue} requests "
            "in hand, the answer is 503."
        ),
        # FastAPI's own pages load their scripts from other sites.
        docs_url=None,
        redoc_url=None,
        # Its traces would hold people's names, and an environment variable could export them.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"model": messages.Refusal, "description": "The request or its photo was refused"},
            "5XX": {"model": messages.Refusal, "description": "The queue is full (503), or the server failed (500)"},
        },
        exception_handlers={RequestValidationError: _bad_form, FacekitError: _failure, Exception: _fault},
        lifespan=lifespan,
    )
    app.add_middleware(Gate, access, limits, metrics)
    Operations(pipeline, gallery, workers, limits, metrics).add_to(app)

    @app.get("/health")
    async def health() -> messages.Health:
        """Answer as long as the server runs, however full its queue is."""
        return messages.Health(status="ok")

    @app.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def read_metrics() -> PlainTextResponse:
        """Give counts and times in Prometheus's text format."""
        text = prometheus_client.generate_latest(metrics.registry)
        return PlainTextResponse(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})

    # FastAPI keeps the schema that it returns here.
    schema = app.openapi()
    if access.token or access.admin_token:
        _declare_tokens(schema)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("facekit.server"), autoescape=True)
    html = environment.get_template("index.html").render(schema=schema, access=access)
    return app


def _declare_tokens(schema: dict[str, Any]) -> None:
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in PUBLIC else [{"token": []}]


async def _bad_form(_: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input."""

    def describe(problem: dict[str, Any]) -> str:
        field = problem["loc"][1] if len(problem["loc"]) > 1 else "the body"
        if "Expected UploadFile" in problem["msg"]:
            return f"{field}: upload the photo itself as a file, as in `curl -F {field}=@photo.jpg`"
        if problem["type"] == "missing":
            return f"{field}: is missing; send it as a field of a multipart form, as `curl -F` does"
        return f"{field}: {problem['msg']}"

    return JSONResponse({"detail": "; ".join(map(describe, error.errors()[:3]))}, 422)


async def _failure(_: Request, error: FacekitError) -> JSONResponse:
    if isinstance(error, GalleryError):
        log.error("facekit: %s", error)
        return JSONResponse({"detail": "the gallery's file cannot be used; the server's log says why"}, 500)
    return JSONResponse({"detail": str(error)}, 413 if isinstance(error, TooLargeError) else 422)


async def _fault(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"unexpected {type(error).__name__}; the server's log says where"}, 500)
