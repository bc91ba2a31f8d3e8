"""The forms that the server takes and the JSON that it gives, from which the OpenAPI schema is made."""

from typing import Annotated

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field


class _Closed(BaseModel):
    # A misspelt field must not pass for one that was left at its default.
    model_config = ConfigDict(extra="forbid")


Aligned = Annotated[bool, Field(description="The images are aligned crops: do not detect")]
Path = Annotated[str, Field(description="The file name that came with the upload")]
Box = Annotated[list[float], Field(description="x1, y1, x2, y2 in the photo as it is displayed")]
Quality = Annotated[float | None, Field(description="From 0 to 1")]
Problem = Annotated[str | None, Field(description="Why the face cannot be judged, or null")]


class DetectForm(_Closed):
    photo: UploadFile


class PhotoForm(DetectForm):
    aligned: Aligned = False


class VerifyForm(_Closed):
    a: UploadFile
    b: UploadFile
    aligned: Aligned = False
    threshold: float | None = Field(None, ge=-1, le=1, description="By default, the one in the model's card")


class EnrollForm(_Closed):
    name: str = Field(min_length=1, max_length=256, description="The person in all of the photos")
    photo: list[UploadFile] = Field(min_length=1, description="Repeat the field for each photo")
    aligned: Aligned = False
    replace: bool = Field(False, description="Drop this person's earlier photos")
    force: bool = Field(False, description="Take a photo that is unlike this person's others, or has another name")


class Face(_Closed):
    box: Box
    score: float
    landmarks: list[list[float]] = Field(description="Eyes, nose and mouth corners, left to right as seen")
    quality: Quality = None
    problem: Problem = None


class EmbeddedFace(Face):
    embedding: list[float] = Field(description="A unit vector")


class IdentifiedFace(_Closed):
    name: str | None = Field(description="Null for a stranger, or a face that cannot be judged")
    similarity: float | None = Field(description="To the nearest enrolled face; null if nobody is enrolled")
    threshold: float | None = Field(description="What the similarity had to reach")
    quality: Quality
    problem: Problem
    box: Box


class Detected(_Closed):
    path: Path
    faces: list[Face]


class Embedded(_Closed):
    path: Path
    faces: list[EmbeddedFace]


class Identified(_Closed):
    path: Path
    faces: list[IdentifiedFace]


class Verified(_Closed):
    same: bool
    similarity: float
    threshold: float
    far: float | None = Field(description="The false-accept rate that the threshold was calibrated for, if known")
    qualities: list[Quality]
    faces: list[Face | None] = Field(description="The face used in each photo; null for an aligned crop")


class Enrolled(_Closed):
    path: Path
    name: str
    box: Box | None
    quality: Quality


class Removed(_Closed):
    removed: str


class Health(_Closed):
    status: str


class Refusal(_Closed):
    detail: str = Field(description="The reason, in one line")
