"""The loss whose gradient `facekit prune` hands to a pruning method."""

import numpy as np
import pytest
from scipy.special import logsumexp

from facekit.jobs import settings
from facekit.jobs.configuration import compose
from facekit.network import Network
from facekit.pruning.embedding_probe import instance_loss
from facekit.tasks.kinds import task_for
from facekit.tasks.recognition.probe import embed_crops


@pytest.fixture
def task_with(tiny, att, tmp_path):
    def make(*overrides):
        config = compose("prune", [f"model={tiny}", f"data.root={att}", "out=x.onnx", *overrides])
        return task_for(Network.load(tiny), settings.request_of(config, tmp_path, cutting=True))

    return make


def test_with_labels_it_is_cosface_on_the_mean_embeddings(task_with):
    task = task_with()
    parent, photos, probe = task.network, task.splits.train, task.probe(task.network, 12)
    (batch,) = probe.batches
    centres = {x: embed_crops(parent, photos.images[photos.labels == x][:4]).sum(0) for x in set(batch[1])}
    losses = []
    for row, label in zip(parent.module(batch[0]).detach().numpy(), batch[1], strict=True):
        logits = {x: 24 * row @ centre / np.linalg.norm(row) / np.linalg.norm(centre) for x, centre in centres.items()}
        logits[label] -= 24 * 0.3
        losses.append(logsumexp([*logits.values()]) - logits[label])
    loss = probe.loss(parent.module, batch)
    loss.backward()
    assert loss.item() == pytest.approx(np.mean(losses), rel=1e-3)
    assert all(weight.grad.any() for weight in parent.module.parameters())


def test_without_labels_it_needs_none(task_with):
    task = task_with("data.labelled=false")
    assert task.probe(task.network, 12).loss is instance_loss
