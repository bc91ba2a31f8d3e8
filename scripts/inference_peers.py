"""Other tools, each as a function from a photo's path to its boxes and embeddings, on a given number of threads.

`models` is a folder with sface.onnx, yunet.onnx and scrfd.onnx, so that all tools have the same weights.
"""

import cv2
import numpy as np


def insightface(models, threads):
    """What `FaceAnalysis.get` does with only detection and recognition loaded, the faces in one batch."""
    import onnxruntime
    from insightface.model_zoo import SCRFD as Scrfd
    from insightface.model_zoo import ArcFaceONNX
    from insightface.utils.face_align import norm_crop

    def load(kind, name):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Two sessions that both spin would slow each other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return kind(str(models / name), onnxruntime.InferenceSession(models / name, options))

    detector, recogniser = load(Scrfd, "scrfd.onnx"), load(ArcFaceONNX, "sface.onnx")
    # SFace scales its own input.
    recogniser.input_mean, recogniser.input_std = 0.0, 1.0
    detector.prepare(0, input_size=(640, 640), det_thresh=0.5)

    def run(path):
        image = cv2.imread(path)
        boxes, landmarks = detector.detect(image)
        return boxes[:, :4], recogniser.get_feat([norm_crop(image, x) for x in landmarks]) if len(boxes) else []

    return run


def opencv(models, threads, cap):
    detector = cv2.FaceDetectorYN.create(str(models / "yunet.onnx"), "", (320, 320), 0.7)
    recogniser = cv2.FaceRecognizerSF.create(str(models / "sface.onnx"), "")

    def run(path):
        image = cv2.imread(path)
        scale = min(1, cap / max(image.shape))
        small = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        faces = detector.detect(small)[1]
        faces = np.zeros((0, 15), np.float32) if faces is None else faces / scale
        embeddings = [recogniser.feature(recogniser.alignCrop(image, face))[0].copy() for face in faces]
        return np.hstack([faces[:, :2], faces[:, :2] + faces[:, 2:4]]), embeddings

    return run
