import pytest
import torch
from torch.nn import functional as F

from sonant import SonantError
from sonant.model.io import save_model
from sonant.training.methods.distillation import DistillationObjective
from tests.helpers import hear, tiny_hybrid, tiny_lm, tiny_model

TARGETS = [[1, 0, 2], [2]]


@pytest.mark.parametrize("is_recognizer", [True, False])
def test_distillation_is_cross_entropy_with_the_softened_teacher(tmp_path, is_recognizer):
    student, order = tiny_hybrid(), [2, 1, 0, 3]  # The teacher numbers its tokens differently.
    taps, batch = hear(student, 30, 12, targets=TARGETS)
    if is_recognizer:
        save_model(
            recognizer := tiny_hybrid("ba ", decoder={"kind": "transformer"}), tmp_path / "t"
        )
        teacher, teacher_taps = recognizer.text_head(), hear(recognizer, 30, 12)[0]
    else:
        teacher, teacher_taps = tiny_lm(tmp_path / "t", "ba "), taps
    teacher_targets = [[order[token] for token in ids] for ids in TARGETS]
    log_probs = teacher.teacher_force(teacher_taps, teacher_targets).log_probs[..., order]
    output = student.text_head().forward_batch(taps, batch)
    expected = F.cross_entropy(
        output.log_probs[output.is_real], (log_probs[output.is_real] / 5).softmax(1)
    )
    loss = DistillationObjective(teacher=str(tmp_path / "t")).loss(student, taps, batch)
    torch.testing.assert_close(loss.mean(), expected)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
    save_model(tiny_model(), tmp_path / "ctc")
    tiny_lm(tmp_path / "backward", backward=True)
    tiny_lm(tmp_path / "other", " xy")
    for name, message in (("ctc", "no forward"), ("backward", "no forward"), ("other", "lacks")):
        with pytest.raises(SonantError, match=message):
            DistillationObjective(teacher=str(tmp_path / name)).check(tiny_hybrid())
