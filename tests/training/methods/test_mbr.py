import pytest
import torch

from sonant import SonantError
from sonant.training.methods.mbr import MbrObjective
from tests.helpers import hear, tiny_hybrid

NBEST = [[[1, 0, 2], [1, 0, 1], [2], []], [[2], [1, 0, 1]]]
ERRORS = [[0.0, 1, 1, 2], [0.0, 2]]
TARGETS = [[1, 0, 2], [2]]


def test_the_risks_gradient_is_the_closed_form_and_a_step_lowers_it():
    head = (model := tiny_hybrid().double()).text_head()
    taps, batch = hear(model, 30, 12, targets=TARGETS)
    parameters = [*head.parameters(), *model.encoder.parameters()]
    risk = MbrObjective().expected_errors(head, taps, batch, NBEST).mean()
    gradients, surrogate = torch.autograd.grad(risk, parameters), 0
    for frames, hyps, errors in zip((30, 12), NBEST, map(torch.tensor, ERRORS), strict=True):
        alone, _ = hear(model, frames)
        scores = torch.stack(
            [head.teacher_force(alone, [ids]).target_log_probs().sum() for ids in hyps]
        )
        probs = (0.8 * scores).softmax(0).detach()
        surrogate += (0.8 * probs * (errors - (probs * errors).sum()) * scores).sum() / 2
    torch.testing.assert_close(gradients, torch.autograd.grad(surrogate, parameters))
    assert all(gradient.abs().max() > 0 for gradient in gradients)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.data -= 0.01 * gradient
    assert (
        MbrObjective().expected_errors(head, *hear(model, 30, 12, targets=TARGETS), NBEST).mean()
        < risk
    )


def test_risk_alone_teaches_the_model_to_choose_among_its_own_hypotheses():
    head, objective = (model := tiny_hybrid().train()).text_head(), MbrObjective()
    head.output.bias.data[-1] += 3  # Short hypotheses, so that some are right.
    taps, batch = hear(model, 30, 12, targets=[[1], [2]])
    nbest, first = objective.decode_nbest(head, taps), objective.loss(model, taps, batch).mean()
    assert [len(hyps) for hyps in nbest] == [4, 4]
    assert all(module.training for module in model.modules())
    optimizer, risks = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(30):
        risks.append(
            objective.expected_errors(head, *hear(model, 30, 12, targets=[[1], [2]]), nbest).mean()
        )
        optimizer.zero_grad()
        risks[-1].backward()
        optimizer.step()
    assert risks[0] == first
    assert risks[-1] < 0.7 * first


def test_a_head_that_is_not_a_decoder_is_refused():
    with pytest.raises(SonantError, match="not an attention head"):
        MbrObjective(heads=["ctc"]).check(tiny_hybrid())
