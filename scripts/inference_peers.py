"""Other tools, each as a function from a photo's path to its boxes and embeddings, on a given number of threads."""

import cv2
import numpy as np

YUNET, SCRFD, RECOGNISER = "face_detection_yunet_2023mar.onnx", "det_500m.onnx", "mobilefacenet_casia.onnx"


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

    detector, recogniser = load(Scrfd, SCRFD), load(ArcFaceONNX, RECOGNISER)
    detector.prepare(0, input_size=(640, 640), det_thresh=0.5)

    def run(path):
        image = cv2.imread(path)
        boxes, landmarks = detector.detect(image)
        return boxes[:, :4], recogniser.get_feat([norm_crop(image, x) for x in landmarks]) if len(boxes) else []

    return run


def opencv(models, threads, cap):
    from facekit.core.alignment import TEMPLATE, similarity_transform

    detector = cv2.FaceDetectorYN.create(str(models / YUNET), "", (320, 320), 0.7)
    recogniser = cv2.dnn.readNetFromONNX(str(models / RECOGNISER))

    def run(path):
        image = cv2.imread(path)
        scale = min(1, cap / max(image.shape))
        small = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        faces = detector.detect(small)[1]
        faces, embeddings = np.zeros((0, 15)) if faces is None else faces / scale, []
        for face in faces:
            crop = cv2.warpAffine(image, similarity_transform(face[4:14].reshape(5, 2), TEMPLATE), (112, 112))
            recogniser.setInput(cv2.dnn.blobFromImage(crop, 1 / 127.5, mean=(127.5,) * 3, swapRB=True))
            embeddings.append(recogniser.forward()[0])
        return np.hstack([faces[:, :2], faces[:, :2] + faces[:, 2:4]]), embeddings

    return run


def facenet_pytorch(models, threads):
    """Its own nets. The recogniser has random weights, which take the same time, so it gets no accuracy."""
    import torch
    from facenet_pytorch import MTCNN, InceptionResnetV1
    from PIL import Image

    torch.set_num_threads(threads)
    detector, recogniser = MTCNN(keep_all=True), InceptionResnetV1().eval()

    @torch.inference_mode()
    def run(path):
        image = Image.open(path).convert("RGB")
        boxes = detector.detect(image)[0]
        if boxes is None:
            return np.zeros((0, 4)), None
        recogniser(detector.extract(image, boxes, None))
        return boxes.astype(float), None

    return run
