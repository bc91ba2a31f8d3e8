"""Reading and writing ONNX files and the card inside them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper

from facekit.core.card import MAX_MODEL_BYTES, ModelCard
from facekit.core.errors import FacekitError, first_line
from facekit.core.files import PathLike, read_bytes

CARD_KEY = "facekit.card"
Part = TypeVar("Part", bound=Message)


def parse_onnx(content: bytes, source: object) -> onnx.ModelProto:
    model = _parse(content, source)
    # A runtime would read whichever local file such a tensor names.
    if _external(model):
        raise FacekitError(f"{source}: its weights are in other files; `facekit import` joins them into one")
    return model


def read_onnx(path: PathLike) -> onnx.ModelProto:
    """With the weights that it keeps in other files, which must be plain files inside its own folder."""
    model, folder = _parse(read_bytes(path, MAX_MODEL_BYTES), path), Path(path).absolute().parent
    size = os.path.getsize(path)
    for tensor in _external(model):
        place = {entry.key: entry.value for entry in tensor.external_data}
        file = folder / place.get("location", "")
        try:
            if not file.resolve().is_relative_to(folder.resolve()):
                raise ValueError("it lies outside the model's folder, or links there; copy both files into one folder")
            stored = file.stat().st_size
            size += min(int(place.get("length", stored)), stored)
            if size > MAX_MODEL_BYTES:
                raise ValueError(f"the model is over the limit of {MAX_MODEL_BYTES:,} bytes")
            # This checks the place again as it opens the file, and refuses links.
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except (OSError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise FacekitError(f"{path}: cannot read its weights from {place.get('location')!r}: {cause}") from error
    return model


def _parse(content: bytes, source: object) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise FacekitError(f"{source}: not an ONNX file, or cut short") from error
    if not model.graph.node or not model.opset_import:
        raise FacekitError(f"{source}: not an ONNX file, or cut short")
    return model


def _external(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in messages(model, onnx.TensorProto) if tensor.external_data]


def messages(message: Message, kind: type[Part]) -> Iterator[Part]:
    """Every part of one kind, however deep: in attributes, subgraphs and functions too."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):
        return  # Listing its fields would copy its data.
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from messages(inner, kind)


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def card_text(model: onnx.ModelProto, source: object) -> str:
    if CARD_KEY not in metadata(model):
        raise FacekitError(
            f"{source}: has no facekit card; add one with `facekit import {source} --images DIR --out FILE`"
        )
    return metadata(model)[CARD_KEY]


def with_card(model: onnx.ModelProto, card: ModelCard) -> bytes:
    """Put the card in the model, and return the file's content."""
    onnx.helper.set_model_props(model, metadata(model) | {CARD_KEY: card.to_json()})
    return model.SerializeToString()


def fingerprint_of(model: onnx.ModelProto, card: ModelCard) -> bytes:
    """Galleries store this, so neither the recipe nor the spelling of its numbers may change."""
    mean, std = (tuple(map(float, x)) if isinstance(x, tuple) else float(x) for x in (card.mean, card.std))
    reading = repr((card.input_size, card.colour, mean, std)).encode()
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True) + reading).digest()
