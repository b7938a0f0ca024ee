import pytest
import torch
from torch.nn import functional as F

from sonant import SonantError
from sonant.model.io import save_model
from sonant.training.methods.distillation import DistillationObjective
from sonant.training.methods.mbr import MbrObjective
from tests.helpers import hear, tiny_hybrid, tiny_lm, tiny_model

LISTS = [[[1, 0, 2], [1, 0, 1], [2], []], [[2], [1, 0, 1]]]
ERRORS = [[0.0, 1, 1, 2], [0.0, 2]]
TARGETS = [[1, 0, 2], [2]]


def test_the_risks_gradient_is_the_closed_form_and_a_step_lowers_it():
    head = (model := tiny_hybrid().double()).text_head()
    taps, batch = hear(model, 30, 12, targets=TARGETS)
    parameters = [*head.parameters(), *model.encoder.parameters()]
    risk = MbrObjective().expected_errors(head, taps, batch, LISTS).mean()
    found, surrogate = torch.autograd.grad(risk, parameters), 0
    for frames, own, errors in zip((30, 12), LISTS, map(torch.tensor, ERRORS), strict=True):
        alone, _ = hear(model, frames)
        scores = torch.stack(
            [head.teacher_force(alone, [ids]).target_log_probs().sum() for ids in own]
        )
        shares = (0.8 * scores).softmax(0).detach()
        surrogate += (0.8 * shares * (errors - (shares * errors).sum()) * scores).sum() / 2
    torch.testing.assert_close(found, torch.autograd.grad(surrogate, parameters))
    assert all(gradient.abs().max() > 0 for gradient in found)
    for parameter, gradient in zip(parameters, found, strict=True):
        parameter.data -= 0.01 * gradient
    assert (
        MbrObjective().expected_errors(head, *hear(model, 30, 12, targets=TARGETS), LISTS).mean()
        < risk
    )


def test_risk_alone_teaches_the_model_to_choose_among_its_own_hypotheses():
    head, objective = (model := tiny_hybrid().train()).text_head(), MbrObjective()
    head.output.bias.data[-1] += 3  # Short hypotheses, so that some are right.
    taps, batch = hear(model, 30, 12, targets=[[1], [2]])
    lists, first = objective.decode_nbest(head, taps), objective.loss(model, taps, batch).mean()
    assert [len(own) for own in lists] == [4, 4]
    assert all(module.training for module in model.modules())
    optimizer, risks = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(30):
        risks.append(
            objective.expected_errors(head, *hear(model, 30, 12, targets=[[1], [2]]), lists).mean()
        )
        optimizer.zero_grad()
        risks[-1].backward()
        optimizer.step()
    assert risks[0] == first
    assert risks[-1] < 0.7 * first


@pytest.mark.parametrize("listens", [True, False])
def test_distillation_is_cross_entropy_with_the_softened_teacher(tmp_path, listens):
    student, order = tiny_hybrid(), [2, 1, 0, 3]  # The teacher numbers its units otherwise.
    taps, batch = hear(student, 30, 12, targets=TARGETS)
    if listens:
        save_model(whole := tiny_hybrid("ba ", decoder={"kind": "transformer"}), tmp_path / "t")
        teacher, heard = whole.text_head(), hear(whole, 30, 12)[0]
    else:
        teacher, heard = tiny_lm(tmp_path / "t", "ba "), taps
    said = teacher.teacher_force(heard, [[order[at] for at in ids] for ids in TARGETS]).log_probs[
        ..., order
    ]
    own = student.text_head().forward_batch(taps, batch)
    wanted = F.cross_entropy(own.log_probs[own.is_real], (said[own.is_real] / 5).softmax(1))
    found = DistillationObjective(teacher=str(tmp_path / "t")).loss(student, taps, batch)
    torch.testing.assert_close(found.mean(), wanted)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
    save_model(tiny_model(), tmp_path / "ctc")
    tiny_lm(tmp_path / "backward", backward=True)
    tiny_lm(tmp_path / "other", " xy")
    for name, message in (("ctc", "no forward"), ("backward", "no forward"), ("other", "lacks")):
        with pytest.raises(SonantError, match=message):
            DistillationObjective(teacher=str(tmp_path / name)).check(tiny_hybrid())
    with pytest.raises(SonantError, match="not an attention head"):
        MbrObjective(heads=["ctc"]).check(tiny_hybrid())
