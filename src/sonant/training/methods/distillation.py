"""Learning from a frozen teacher's view of each next token: a recogniser's, or a neural LM's."""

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
    """Cross-entropy with a frozen teacher's next tokens."""

    kind: str = "distillation"
    teacher: AbsolutePath
    """A neural LM, or a recogniser with the same frontend."""
    temperature: PositiveFloat = 5.0
    """Softens the teacher, and not the student."""

    @cached_property
    def _teacher_model(self) -> Model:
        return load_model(self.teacher)

    def _teacher_head(self, student: AutoregressiveHead) -> tuple[AutoregressiveHead, Tensor]:
        """The teacher's first decoder of that direction, and its number for each of our tokens."""
        teacher, own = self._teacher_model, student.settings
        for head in map(teacher.head, [teacher.settings.main_head, *teacher.heads]):
            if isinstance(head, AutoregressiveHead) and head.settings.backward == own.backward:
                kind = head.settings.units.kind
                return head, map_token_ids(head.context.inventory, kind, student, self.teacher)
        direction = "backward" if own.backward else "forward"
        raise SonantError(f"{self.teacher} has no {direction} decoder or LM. Name another teacher.")

    def check(self, model: Model) -> None:
        head, _ = self._teacher_head(self.decoder_head(model))
        theirs = self._teacher_model.settings.frontend
        if head.settings.transcribes and theirs != model.settings.frontend:
            raise SonantError(
                f"{self.teacher} reads other features than this model. "
                f"Set model.frontend to the teacher's: {theirs.dump()}"
            )

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        student = self.decoder_head(model)
        if self._teacher_model.device != model.device:
            self._teacher_model.to(model.device)
        teacher, rows = self._teacher_head(student)
        with torch.no_grad():
            heard = (
                self._teacher_model(batch.inputs, batch.lengths)
                if teacher.settings.transcribes
                else taps
            )
            sequences = [rows.numpy()[ids] for ids in student.batch_targets(taps, batch)]
            log_probs = teacher.teacher_force(heard, sequences).log_probs[
                ..., to_device(rows, model.device)
            ]
        taught = student.forward_batch(taps, batch)
        return taught.masked_sum(
            -((log_probs / self.temperature).softmax(2) * taught.log_probs).sum(2)
        )
