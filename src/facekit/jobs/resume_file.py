"""The file from which a killed recovery goes on."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from facekit.network import read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ResumeFile:
    path: Path

    @classmethod
    def beside(cls, out: Path, parent: nn.Module, *settings: object) -> Self:
        """Its name stands for the job, so a job with other weights or settings neither reads it nor replaces it."""
        digest = hashlib.sha256(repr((FORMAT_VERSION, *settings)).encode())
        for tensor in parent.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return cls(out.with_suffix(f".{digest.hexdigest()[:12]}.resume"))

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        log.info("Going on from %s", self.path)
        return read_checkpoint(self.path)

    def write(self, state: dict[str, Any]) -> None:
        write_checkpoint(state, self.path)
