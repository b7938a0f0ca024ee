import pytest

from sonant.training.timeline import Timeline
from tests.helpers import recipe


def play(settings, tick=lambda timeline: None):
    """Return each update's stage, task and clocks, with ten batches to an epoch."""
    plan = recipe(settings)
    timeline = Timeline(plan, [dict.fromkeys(tasks, 10) for tasks in plan.tasks], started=0)
    played = []
    while True:
        while not timeline.is_stage_over():
            played.append(
                (timeline.stage, timeline.current_task, timeline.clocks([[]] * len(plan.stages)))
            )
            tick(timeline)
            timeline.advance()
        if not timeline.next_stage():
            return played


@pytest.mark.parametrize(
    ("budget", "stages", "lengths"),
    [
        ({"updates": 100}, [{"share": 0.2}, {}], [20, 80]),
        ({"updates": 100}, [{"share": 1}, {"updates": 10}, {"share": 2}], [30, 10, 60]),
        ({"epochs": 5}, [{"epochs": 1}, {"tasks": {"main": {"accumulate": 2}}}], [10, 20]),
        ({}, [{"updates": 3}, {"epochs": 1.5}], [3, 15]),
        ({"updates": 12}, [{"updates": 10}, {"updates": 10}], [10, 2]),
    ],
)
def test_stage_lengths(budget, stages, lengths):
    played = [stage for stage, _, _ in play({"budget": budget, "stages": stages})]
    assert played == [stage for stage, length in enumerate(lengths) for _ in range(length)]


def test_tasks_take_turns_and_keep_their_own_clocks():
    stages = [
        {"updates": 2, "tasks": {"a": {}}},
        {"updates": 7, "tasks": {"a": {}, "b": {"repeat": 2}}},
    ]
    played = play({"stages": stages})
    assert "".join(task for _, task, _ in played) == "aaabbabba"
    counts = [(clocks.task.update, clocks.task.total) for _, task, clocks in played if task == "a"]
    assert counts == [(1, 5), (2, 5), (3, 5), (4, 5), (5, 5)]
    assert [clocks.run.update for _, _, clocks in played] == list(range(1, 10))
    assert [clocks.stage.update for _, _, clocks in played] == [1, 2, *range(1, 8)]


def test_minutes_are_shared_by_time_whatever_the_pace(monkeypatch):
    now = [10.0]  # Spent before the first update.
    monkeypatch.setattr("sonant.training.distributed.time.monotonic", lambda: now[0])

    def tick(timeline):
        now[0] += (0.1, 0.4)[timeline.stage]

    played = play({"budget": {"minutes": 1}, "stages": [{"share": 0.2}, {}]}, tick)
    assert now[0] == pytest.approx(60, abs=0.3)
    assert [stage for stage, _, _ in played].count(0) == pytest.approx(100, abs=1)
    assert played[150][2].run.total == pytest.approx(len(played), abs=1)


def test_a_slow_first_update_does_not_look_like_much_of_the_run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("sonant.training.distributed.time.monotonic", lambda: now[0])

    def tick(timeline):
        now[0] += 0.02 if timeline.updates else 5

    played = play({"budget": {"minutes": 0.3}}, tick)
    assert not any(clocks.run.num_periods("10%") for _, _, clocks in played[:50])
