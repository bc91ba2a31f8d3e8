"""The commands as HTTP operations. The event loop only parses and answers; all else runs on the workers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Form, HTTPException, UploadFile
from fastapi.responses import JSONResponse

from facekit.core.errors import UnknownPersonError
from facekit.core.image import Upload
from facekit.gallery.gallery import Gallery
from facekit.inference.pipeline import Pipeline
from facekit.server import messages
from facekit.server.limits import Limits
from facekit.server.metrics import Metrics
from facekit.server.searches import Answer, SharedSearches

Result = TypeVar("Result")
_MULTIPART = "multipart/form-data"


class Operations:
    """Each method's docstring is its description in the schema."""

    def __init__(
        self, pipeline: Pipeline, gallery: Gallery | None, workers: Executor, limits: Limits, metrics: Metrics
    ) -> None:
        self._pipeline, self._workers, self._limits, self._metrics = pipeline, workers, limits, metrics
        self._served = (gallery, SharedSearches(gallery)) if gallery else None

    def add_to(self, app: FastAPI) -> None:
        def add(method: str, path: str, operation: Any, answer: Any, files: int = 0, shown: bool = True) -> None:
            app.router.add_api_route(
                path,
                operation,
                methods=[method],
                response_model=answer,
                include_in_schema=shown,
                form_limits={"max_files": files, "max_fields": 8},
            )

        add("POST", "/detect", self.detect, messages.Detected, 1)
        add("POST", "/embed", self.embed, messages.Embedded, 1)
        add("POST", "/verify", self.verify, messages.Verified, 2)
        shown = self._served is not None
        add("POST", "/identify", self.identify, messages.Identified, 1, shown)
        add("POST", "/enroll", self.enroll, list[messages.Enrolled], self._limits.photos_per_enrolment, shown)
        add("GET", "/people", self.people, dict[str, int], shown=shown)
        add("DELETE", "/people/{name:path}", self.remove, messages.Removed, shown=shown)

    async def detect(self, form: Annotated[messages.DetectForm, Form(media_type=_MULTIPART)]) -> JSONResponse:
        """Find every face in a photo, largest first."""
        photo = self._upload(form.photo)
        faces = await self._run(self._pipeline.detect, photo)
        return JSONResponse({"path": photo.name, "faces": [face.to_json() for face in faces]})

    async def embed(self, form: Annotated[messages.PhotoForm, Form(media_type=_MULTIPART)]) -> JSONResponse:
        """Give every face in a photo its embedding."""
        photo = self._upload(form.photo)
        faces, embeddings = await self._run(self._pipeline.embed, photo, form.aligned)
        rows = [face.to_json() | {"embedding": row.tolist()} for face, row in zip(faces, embeddings, strict=True)]
        return JSONResponse({"path": photo.name, "faces": rows})

    async def verify(self, form: Annotated[messages.VerifyForm, Form(media_type=_MULTIPART)]) -> JSONResponse:
        """Say whether two photos show one person."""
        a, b = self._upload(form.a, "a"), self._upload(form.b, "b")
        result = await self._run(lambda: self._pipeline.verify(a, b, aligned=form.aligned, threshold=form.threshold))
        return JSONResponse(result.to_json())

    async def identify(self, form: Annotated[messages.PhotoForm, Form(media_type=_MULTIPART)]) -> JSONResponse:
        """Name every face in a photo."""
        photo, (_, searches), answer = self._upload(form.photo), self._require_gallery(), Answer()
        # A request that is cancelled must not cancel what a search is about to answer.
        answer.set_running_or_notify_cancel()

        def work() -> None:
            try:
                found = self._pipeline.embed(photo, form.aligned)
            except Exception as error:
                answer.set_exception(error)
            else:
                searches.submit(*found, answer)

        self._workers.submit(work)
        matches = await asyncio.wrap_future(answer)
        for _, match in matches:
            self._metrics.faces.labels("unusable" if match.problem else "known" if match.name else "stranger").inc()
        return JSONResponse({"path": photo.name, "faces": [match.to_json(face) for face, match in matches]})

    async def enroll(self, form: Annotated[messages.EnrollForm, Form(media_type=_MULTIPART)]) -> JSONResponse:
        """Add photos of one person: all of them or, if one is unusable, none. They are on disk before the answer."""
        photos, (gallery, _) = [self._upload(file) for file in form.photo], self._require_gallery()
        done = await self._run(
            lambda: gallery.enroll(form.name, *photos, replace=form.replace, aligned=form.aligned, force=form.force)
        )
        return JSONResponse([enrolment.to_json() for enrolment in done])

    async def people(self) -> JSONResponse:
        """List each enrolled name with its number of photos."""
        return JSONResponse(await self._run(self._require_gallery()[0].people))

    async def remove(self, name: str) -> JSONResponse:
        """Erase a person from the gallery's file."""
        try:
            await self._run(self._require_gallery()[0].remove, name)
        except UnknownPersonError:
            raise HTTPException(404, f"nobody is enrolled as {name!r}") from None
        return JSONResponse({"removed": name})

    def _require_gallery(self) -> tuple[Gallery, SharedSearches]:
        if self._served is None:
            raise HTTPException(404, "this server has no gallery; start it as `facekit serve GALLERY`")
        return self._served

    def _upload(self, file: UploadFile, field: str = "photo") -> Upload:
        return Upload(file.file.read(), file.filename or field, round(self._limits.megapixels * 1e6))

    async def _run(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)
