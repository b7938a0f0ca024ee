"""Token-level knowledge distillation from a frozen teacher: a recogniser or a neural LM."""

from functools import cached_property

import torch
from pydantic import PositiveFloat
from torch import Tensor

from sonant.corpus.batch import Batch
from sonant.model.file_format import AbsolutePath
from sonant.model.heads.autoregressive import AutoregressiveHead
from sonant.model.heads.base import Loss
from sonant.model.heads.lm import map_token_ids
from sonant.model.io import load_model
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.training.methods.base import DecoderObjective
from sonant.utils.devices import to_device
from sonant.utils.errors import SonantError


class DistillationObjective(DecoderObjective):
    """Knowledge distillation: cross-entropy with a frozen teacher's next-token distribution."""

    kind: str = "distillation"
    teacher: AbsolutePath
    """The teacher's model file or run: a neural LM, or a recogniser with the same frontend."""
    temperature: PositiveFloat = 5.0
    """The softmax temperature of the teacher. The student's is always 1."""

    @cached_property
    def _teacher_model(self) -> Model:
        return load_model(self.teacher)

    def _teacher_head(self, student: AutoregressiveHead) -> tuple[AutoregressiveHead, Tensor]:
        """Return the teacher's first decoder that runs in the student's direction, and the
        teacher's id for each of the student's tokens."""
        model, is_backward = self._teacher_model, student.settings.backward
        for head in map(model.head, [model.settings.main_head, *model.heads]):
            if isinstance(head, AutoregressiveHead) and head.settings.backward == is_backward:
                kind = head.settings.units.kind
                return head, map_token_ids(head.context.inventory, kind, student, self.teacher)
        direction = "backward" if is_backward else "forward"
        raise SonantError(f"{self.teacher} has no {direction} decoder or LM. Name another teacher.")

    def check(self, model: Model) -> None:
        head, _ = self._teacher_head(self.decoder_head(model))
        teacher_frontend = self._teacher_model.settings.frontend
        if head.settings.transcribes and teacher_frontend != model.settings.frontend:
            raise SonantError(
                f"{self.teacher} reads other features than this model. "
                f"Set model.frontend to the teacher's: {teacher_frontend.dump()}"
            )

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        student = self.decoder_head(model)
        if self._teacher_model.device != model.device:
            self._teacher_model.to(model.device)
        teacher, teacher_ids = self._teacher_head(student)
        with torch.no_grad():
            teacher_taps = taps  # An LM does not read the audio.
            if teacher.settings.transcribes:
                teacher_taps = self._teacher_model(batch.inputs, batch.lengths)
            targets = [teacher_ids.numpy()[ids] for ids in student.batch_targets(taps, batch)]
            log_probs = teacher.teacher_force(teacher_taps, targets).log_probs
            log_probs = log_probs[..., to_device(teacher_ids, model.device)]  # (B, U, V)
        output = student.forward_batch(taps, batch)
        soft_targets = (log_probs / self.temperature).softmax(dim=2)
        return output.masked_sum(-(soft_targets * output.log_probs).sum(dim=2))
