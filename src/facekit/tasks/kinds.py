"""Which task handles which kind of model."""

from facekit.core.card import DETECTION, RECOGNITION
from facekit.network import Network
from facekit.tasks.base import Request, Task
from facekit.tasks.detection.task import DetectionTask
from facekit.tasks.recognition.task import RecognitionTask

TASKS: dict[str, type[Task]] = {RECOGNITION: RecognitionTask, DETECTION: DetectionTask}


def task_for(network: Network, request: Request) -> Task:
    return TASKS[network.card.task](network, request)
