import math

import pytest
import torch

from sonant.utils.schedules import Clock, Clocks, Schedule
from sonant.utils.settings import SettingError
from tests.helpers import clocks


def curve(document, total=100, base=1.0):
    schedule = Schedule.parse(document)
    return [schedule.at(clocks(u, total), base) for u in range(1, total + 1)]


def linear(u):
    return 0.1 + 0.9 * (100 - u) / (100 - 30)


@pytest.mark.parametrize(
    ("kind", "after_hold"),
    [
        ({"kind": "inv_sqrt"}, lambda u: math.sqrt(30 / u)),
        ({"kind": "linear"}, linear),
        ({"kind": "cosine", "final": 0}, lambda u: (1 + math.cos(math.pi * (u - 30) / 70)) / 2),
        ({"kind": "step", "every": 15}, lambda u: 2 ** -(1 + (u - 30) // 15)),
    ],
)
def test_warms_up_holds_and_then_follows_its_closed_form(kind, after_hold):
    expected = [u / 10 if u <= 10 else 1 if u <= 30 else after_hold(u) for u in range(1, 101)]
    assert curve({**kind, "warmup": 10, "hold": 30}) == pytest.approx(expected)
    assert curve({**kind, "warmup": "1 epoch", "hold": "30%"}) == pytest.approx(expected)


def test_step_holds_for_at_least_one_step_after_the_warm_up():
    assert curve({"kind": "step", "warmup": 10, "every": 20})[29:31] == [1, 0.5]


def test_custom_waits_at_the_floor_and_rejoins_linear():
    values = curve({"kind": "custom", "warmup": 10, "hold": 30, "ramp_start": 50, "ramp_end": 60})
    assert values[9] == 1
    assert values[10:50] == pytest.approx([0.1] * 40)
    assert values[54] == pytest.approx((0.1 + linear(55)) / 2)
    assert values[59:] == pytest.approx([linear(u) for u in range(60, 101)])


@pytest.mark.parametrize("cap", [None, 0.5])
def test_noam_matches_the_paper(cap):
    expected = [min(5 / 8 * min(u**-0.5, u * 20**-1.5), (cap or 99) / 8) for u in range(1, 101)]
    document = {"kind": "noam", "warmup": 20, "width": 64, "cap": cap}
    assert curve(document, base=5) == pytest.approx(expected)


def test_epoch_decay_starts_at_its_epoch():
    values = curve({"kind": "epoch_decay", "start_epoch": 2, "factor": 0.5})
    assert values[:40] == [1] * 20 + [0.5] * 10 + [0.25] * 10


@pytest.mark.parametrize("patience", [0, 1, 2])
def test_plateau_agrees_with_pytorch(patience):
    scores = [9, 8, 8, 8.5, 7, 7.5, 7.2, 7.1, 7.3, 7, 7.4, 6, 6.5]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    oracle = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=patience, threshold=0
    )
    schedule = Schedule.parse({"kind": "plateau", "patience": patience})
    for seen, score in enumerate(scores, start=1):
        oracle.step(score)
        assert schedule.at(clocks(1, scores=scores[:seen])) == optimizer.param_groups[0]["lr"]


def test_plateau_ignores_validations_before_its_start():
    schedule = Schedule.parse({"kind": "plateau", "start_validation": 4})
    assert schedule.at(clocks(1, scores=[1, 2, 2, 2, 2])) == 0.25


def test_delay_is_taken_off_both_the_update_and_the_total():
    document = {"kind": "linear", "warmup": 5, "value": 3}
    assert curve({**document, "delay": 40}) == pytest.approx([0] * 40 + curve(document, total=60))


def test_reads_the_clock_that_it_names():
    now = Clocks(run=Clock(8, 10, 1), stage=Clock(4, 10, 1), task=Clock(2, 10, 1))
    for clock, expected in (("run", 0.8), ("stage", 0.4), ("task", 0.2)):
        assert (
            Schedule.parse({"kind": "constant", "warmup": 10, "clock": clock}).at(now) == expected
        )


@pytest.mark.parametrize("span", [0.5, -1, "soon", True])
def test_a_bad_span_is_told_how_to_write_one(span):
    with pytest.raises(SettingError, match=r"warmup: .*'2 epochs'"):
        Schedule.parse({"kind": "constant", "warmup": span})


def test_flashlights_schedule_falls_smoothly_and_halves_by_epoch():
    falling = Schedule.parse({"kind": "flashlight", "factor": 0.25, "every": 20, "halve_at": 3})
    values = [falling.at(clocks(update)) for update in (10, 20, 30, 40)]
    assert values == [1 / 2, 1 / 4, 1 / 16, 1 / 64]
    cosine = Schedule.parse({"kind": "flashlight", "cosine": True})
    assert cosine.at(clocks(50)) == pytest.approx(0.5**0.5)
