"""A FastAPI wrapper around insightface, which server_benchmark.py starts with its folder and one of three ways.

plain          one FaceAnalysis with its own defaults, on every core
pooled         a single-threaded FaceAnalysis for each core, detecting at 640 x 640 only
pooled-small   the same at 256 x 256, which suits small photos and misses small faces in large ones
"""

import json
import queue
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, UploadFile
from insightface.app import FaceAnalysis

from facekit.core.parallel import usable_cores
from facekit.server.listening import bind, url_of

work, way = Path(sys.argv[1]), sys.argv[2]
threads = usable_cores() if way == "plain" else 1
cv2.setNumThreads(threads)


def load():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Two sessions that both spin would slow each other.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    analysis = FaceAnalysis(str(work / "models"), providers=["CPUExecutionProvider"], sess_options=options)
    analysis.prepare(0, det_size={"plain": None, "pooled": (640, 640), "pooled-small": (256, 256)}[way])
    return analysis


people, free, app = np.load(work / "people.npy"), queue.SimpleQueue(), FastAPI()
# The plain way lets every request use the one copy at once.
for copy in [load()] * 64 if way == "plain" else [load() for _ in range(usable_cores())]:
    free.put(copy)


@app.post("/identify")
def identify(photo: UploadFile):
    analysis = free.get()
    faces = analysis.get(cv2.imdecode(np.frombuffer(photo.file.read(), np.uint8), cv2.IMREAD_COLOR))
    free.put(analysis)
    scores = [people @ face.normed_embedding for face in faces]
    return [
        {"name": str(row.argmax()), "similarity": float(row.max()), "box": face.bbox.tolist()}
        for face, row in zip(faces, scores, strict=True)
    ]


listener = bind("127.0.0.1", 0)
listener.listen()
print(json.dumps({"url": url_of(listener)}), flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
