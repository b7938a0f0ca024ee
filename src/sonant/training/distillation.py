"""Learning from a frozen teacher's view of each next token: a recogniser's, or a neural LM's."""

from functools import cached_property

import torch
from pydantic import PositiveFloat
from torch import Tensor

from sonant.corpus.batching import Batch
from sonant.devices import send
from sonant.errors import SonantError
from sonant.model.files import FileSetting
from sonant.model.heads.base import Loss
from sonant.model.heads.lm import rows_in
from sonant.model.heads.sequences import SequenceHead
from sonant.model.model import Model
from sonant.model.taps import Taps
from sonant.recognition.model_file import load_model
from sonant.training.objectives import DecoderObjective


class Distillation(DecoderObjective):
    """Cross-entropy with a frozen teacher's next tokens."""

    kind: str = "distillation"
    teacher: FileSetting
    """A neural LM, or a recogniser with the same frontend."""
    temperature: PositiveFloat = 5.0
    """Softens the teacher, and not the student."""

    @cached_property
    def _model(self) -> Model:
        return load_model(self.teacher)

    def _head_like(self, student: SequenceHead) -> tuple[SequenceHead, Tensor]:
        """The teacher's first decoder of that direction, and its number for each of our tokens."""
        teacher, own = self._model, student.settings
        for head in map(teacher.head, [teacher.settings.main_head, *teacher.heads]):
            if isinstance(head, SequenceHead) and head.settings.backward == own.backward:
                kind = head.settings.units.kind
                return head, rows_in(head.context.inventory, kind, student, self.teacher)
        direction = "backward" if own.backward else "forward"
        raise SonantError(f"{self.teacher} has no {direction} decoder or LM. Name another teacher.")

    def check(self, model: Model) -> None:
        head, _ = self._head_like(self.decoder(model))
        theirs = self._model.settings.frontend
        if head.settings.transcribes and theirs != model.settings.frontend:
            raise SonantError(
                f"{self.teacher} reads other features than this model. "
                f"Set model.frontend to the teacher's: {theirs.dump()}"
            )

    def loss(self, model: Model, taps: Taps, batch: Batch) -> Loss:
        student = self.decoder(model)
        if self._model.device != model.device:
            self._model.to(model.device)
        teacher, rows = self._head_like(student)
        with torch.no_grad():
            heard = (
                self._model(batch.inputs, batch.lengths) if teacher.settings.transcribes else taps
            )
            sequences = [rows.numpy()[ids] for ids in student.tokens(taps, batch)]
            log_probs = teacher.teach(heard, sequences).log_probs[..., send(rows, model.device)]
        taught = student.taught(taps, batch)
        return taught.summed(-((log_probs / self.temperature).softmax(2) * taught.log_probs).sum(2))
