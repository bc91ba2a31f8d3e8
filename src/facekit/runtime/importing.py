"""Another project's ONNX file as a model of ours."""

from pathlib import Path

from facekit.core.files import PathLike
from facekit.runtime.model_file import ModelFile
from facekit.runtime.onnx_file import read_onnx
from facekit.runtime.presets import Foreign


def import_model(path: PathLike, preset: str, licence: str = "unknown", training_data: str = "unknown") -> ModelFile:
    name = Path(path).stem
    content = Foreign(read_onnx(path), path, preset).content(name=name, licence=licence, training_data=training_data)
    return ModelFile(content, name, cacheable=False)
