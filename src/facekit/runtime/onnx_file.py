"""Reading and writing ONNX files and the card inside them."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from facekit.core.card import MAX_MODEL_BYTES, ModelCard
from facekit.core.errors import FacekitError
from facekit.core.files import PathLike, read_bytes

CARD_KEY = "facekit.card"


def parse_onnx(content: bytes, source: object) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise FacekitError(f"{source}: not an ONNX file, or cut short") from error
    if not model.graph.node or not model.opset_import:
        raise FacekitError(f"{source}: not an ONNX file, or cut short")
    # A runtime would read whichever local file such a tensor names.
    if any(tensor.external_data for tensor in _tensors(model)):
        raise FacekitError(f"{source}: its weights are in other files; save it as one ONNX file")
    return model


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


def read_onnx(path: PathLike) -> onnx.ModelProto:
    return parse_onnx(read_bytes(path, MAX_MODEL_BYTES), path)


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def card_text(model: onnx.ModelProto, source: object) -> str:
    if CARD_KEY not in metadata(model):
        raise FacekitError(
            f"{source}: has no facekit card; add one with `facekit import {source} --preset NAME --out FILE`"
        )
    return metadata(model)[CARD_KEY]


def with_card(model: onnx.ModelProto, card: ModelCard) -> bytes:
    """Put the card in the model, and return the file's content."""
    onnx.helper.set_model_props(model, metadata(model) | {CARD_KEY: card.to_json()})
    return model.SerializeToString()
