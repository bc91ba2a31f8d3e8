"""The Lightning module that trains a recogniser."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from facekit.core.errors import FacekitError
from facekit.data.dataset import CropDataset
from facekit.evaluation.protocols import PairSet, Unseen, images_of
from facekit.evaluation.verification import Evaluation
from facekit.models.heads.margin_head import MarginHead
from facekit.models.heads.teacher_centres import TeacherCentres
from facekit.network import Network
from facekit.optim.sampled_rows import SampledRows, has_rows
from facekit.pruning.probe import layer_inputs, unit_embedding
from facekit.tasks.recognition.centres import start_centres
from facekit.tasks.recognition.lessons import Lessons
from facekit.training.module import Recipe, TaskModule

CENTRES = "head.centres"


class RecognitionModule(TaskModule):
    """Learns from a head's labels, from a teacher's embeddings, or from both. Batches are (crops, labels).

    `validation` picks the best checkpoint, and the sets in `also` are only logged. Checkpoints get a threshold from
    `calibrate_on`, which is usually the validation set. With `pretrained`, the class centres start where the backbone
    puts each person. With `lessons`, the teacher runs only before training, and batches come from `NumberedCrops`.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        head: MarginHead | None,
        data: Any = None,
        classes: Sequence[str] = (),
        validation: Unseen | None = None,
        also: Mapping[str, PairSet] | None = None,
        teacher: Network | None = None,
        teacher_weight: float = 1.0,
        pretrained: bool = False,
        calibrate_on: PairSet | None = None,
        lessons: Lessons | None = None,
    ) -> None:
        super().__init__(network, recipe, data, teacher)
        self.head, self.classes, self.teacher_weight = head, list(classes), teacher_weight
        self.validation, self.calibrate_on, self.lessons = validation, calibrate_on, lessons
        self._centres_unset = pretrained and not isinstance(head, TeacherCentres)
        self.sets: dict[str, Unseen] = {"val": validation} if validation else {}
        self.sets |= {f"val/{name}": protocol for name, protocol in (also or {}).items()}
        if calibrate_on and calibrate_on is not validation:
            self.sets["val/unseen"] = calibrate_on
        self._embedded: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._sampled: SampledRows | None = None

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        crops, labels, lessons = batch[0], batch[1], self.lessons
        with layer_inputs(self.backbone, lessons.student_layers if lessons else set()) as inside:
            embeddings = self(crops)
        losses = [(1 - self.done) * lessons.feature_loss(inside, *batch[2:])] if lessons and inside else []
        if self.teacher:
            taught = lessons.embeddings(labels, batch[2]) if lessons else self._taught(crops)
            losses.append(self.teacher_weight * (unit_embedding(embeddings) - taught).square().sum(1).mean())
            if isinstance(self.head, TeacherCentres) and not lessons:
                self.head.follow(embeddings, taught, labels)
        if self.head:
            losses.append(self.head(embeddings, labels))
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _taught(self, crops: Tensor) -> Tensor:
        assert self.teacher is not None
        inputs, size = self.teacher.inputs(crops), self.teacher.card.crop_size
        if inputs.shape[2:] != size:
            inputs = functional.interpolate(inputs, size, mode="bilinear", antialias=True)
        return unit_embedding(self.teacher.module(inputs))

    def before_cut(self) -> None:
        super().before_cut()
        # From here on it trains a child, whose threshold follows its parent's.
        self.calibrate_on = None
        if self.lessons:
            # They read channels that are about to go.
            del self.lessons.features[:]
        if self.head:
            self.head.share_out(0, 1)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.head and stage == "fit":
            self.head.share_out(self.global_rank, self.trainer.world_size)
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, [CENTRES])

    def on_train_start(self) -> None:
        if self.head and self._centres_unset and not self.global_step:
            start_centres(self.head, self.network, self.data)
        self._centres_unset = False
        super().on_train_start()
        if self.lessons and self.lessons.features:
            # Compiled code does not call the hooks that read the student's features.
            self._compiled = None
        if self.lessons and not self.lessons.prepared:
            with self.before_the_schedule():
                self.lessons.prepare(self.recipe.schedule.minutes)
            if isinstance(self.head, TeacherCentres):
                self.head.centres.copy_(self.head.shard.own(self.lessons.centres))

    def val_dataloader(self) -> Any:
        size = self._network.card.crop_size
        return [self.recipe.loading.validation(CropDataset(images_of(unseen), size)) for unseen in self.sets.values()]

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int, dataloader_idx: int = 0) -> None:
        rows = unit_embedding(self(batch[0]))
        if not isinstance(list(self.sets.values())[dataloader_idx], PairSet):
            rows = rows * self._taught(batch[0])
        self._embedded[dataloader_idx].append((rows.cpu(), batch[1].cpu()))

    def on_validation_epoch_end(self) -> None:
        embedded, self._embedded = self._embedded, defaultdict(list)
        if self.trainer.sanity_checking:
            return
        for number, (name, unseen) in enumerate(self.sets.items()):
            parts = self.from_all_processes(embedded[number])
            # By index, since DDP repeats a few photos to even out its processes.
            rows = np.zeros((len(images_of(unseen)), parts[0][0].shape[1]), np.float32)
            for values, indices in parts:
                rows[indices.numpy()] = values.numpy()
            if not isinstance(unseen, PairSet):
                # With no labels, the mean cosine to the teacher stands for accuracy.
                self.log("val/accuracy", float(rows.sum(1).mean()), prog_bar=True, sync_dist=True)
                continue
            result = Evaluation(name, unseen, rows)
            self.log(f"{name}/accuracy", result.accuracy, prog_bar=True, sync_dist=True)
            if unseen is self.validation:
                self.log("val/eer", result.scores.equal_error_rate(), sync_dist=True)
            if unseen is self.calibrate_on:
                card = replace(self._network.card, calibration=result.calibrate_if_possible())
                self._network = replace(self._network, card=card)

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups = super().parameter_groups()
        if self.lessons:
            groups.append({"params": list(self.lessons.named_parameters("lessons"))})
        if self.head is None:
            return groups
        margin = [(name, x) for name, x in self.head.named_parameters("head") if name != CENTRES]
        # The centres come last, where a checkpoint's reader finds them.
        return [*groups, {"params": margin}, {"params": [(CENTRES, self.head.centres)]}]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.head and self.head.centres.grad is not None and self.head.centres.grad.is_sparse:
            self._sampled = SampledRows(optimizer, self.head.centres)

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        if self._sampled:
            self._sampled.put_back()
            self._sampled = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["classes"] = self.classes
        if self.head:
            _map_centres(checkpoint, self.head.shard.whole)

    def prepare_to_resume(self, checkpoint: dict[str, Any], path: str, epochs: int) -> None:
        super().prepare_to_resume(checkpoint, path, epochs)
        if checkpoint.get("classes") != self.classes:
            raise FacekitError(f"{path}: was trained on other people, so its centres do not fit")
        if self.head and checkpoint["state_dict"][CENTRES].shape[1] != self.head.centres.shape[1]:
            raise FacekitError(f"{path}: has centres of another size; resume with its settings")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.head:
            _map_centres(checkpoint, self.head.shard.own)


def _map_centres(checkpoint: dict[str, Any], change: Callable[[Tensor], Tensor]) -> None:
    """A checkpoint holds every class's centre and momentum, so any number of processes can resume it."""
    checkpoint["state_dict"][CENTRES] = change(checkpoint["state_dict"][CENTRES])
    for optimizer in checkpoint.get("optimizer_states", ()):
        (index,) = optimizer["param_groups"][-1]["params"]
        # A new dictionary, since the old one is the optimiser's own.
        moments = optimizer["state"].get(index, {})
        optimizer["state"][index] = {key: change(x) if has_rows(x) else x for key, x in moments.items()}
