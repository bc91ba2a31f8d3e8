"""The published models that the inference benchmarks use."""

from facekit.runtime.importing import import_model

# The zoo's defaults come first. SFace's float release is stood in for by its 8-bit release, turned back into floats.
PUBLISHED = {
    "sface": ("face_recognition_sface_2021dec_int8bq.onnx", "sface"),
    "yunet": ("face_detection_yunet_2023mar.onnx", "yunet"),
    "scrfd": ("det_500m.onnx", "scrfd"),
    "edgeface": ("edgeface_xxs.onnx", "arcface"),
    "mobilefacenet": ("mobilefacenet_casia.onnx", "arcface"),
}


def imported(data, name, work):
    """The path of the model with its card, in the folder `work`."""
    if not (path := work / f"{name}.onnx").exists():
        file, preset = PUBLISHED[name]
        import_model(data / "models" / file, preset).save(path)
    return path
