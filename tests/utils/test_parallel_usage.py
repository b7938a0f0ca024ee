import pytest

from sonant.utils import parallel
from sonant.utils.parallel import CpuCounters, CpuUsage


def counters(path, monkeypatch, seconds, own_seconds, rows):
    lines = ["cpu  9 9 9 9 9 9 9 9 0 0", *rows, "intr 12 0 3", "procs_running 2"]
    (path / "stat").write_text("\n".join(lines))
    monkeypatch.setattr(parallel, "_PROC_STAT", path / "stat")
    return CpuCounters(seconds, own_seconds, CpuCounters.read().ticks)


def test_the_available_cores_are_those_used_by_this_process_or_by_none(tmp_path, monkeypatch):
    zeros = [f"cpu{core} 0 0 0 0 0 0 0 0 0 0" for core in (0, 1, 10)]
    before = counters(tmp_path, monkeypatch, 5.0, 1.0, zeros)
    rows = [
        "cpu0 0 200 0 0 0 0 0 0 0 0",  # A program of low priority.
        "cpu1 90 0 10 70 20 0 0 10 0 0",
        "cpu10 0 0 0 200 0 0 0 0 0 0",
    ]
    after = counters(tmp_path, monkeypatch, 7.0, 2.0, rows)
    assert after.usage_since(before, {0, 1}).idle == {0: 0.0, 1: 0.5}
    assert after.usage_since(before, {0, 1}).available == pytest.approx(1.0)
    assert after.usage_since(before, {0, 1, 10}).available == pytest.approx(2.0)


def test_a_sandbox_that_keeps_no_count_does_not_look_busy(tmp_path, monkeypatch):
    before = counters(tmp_path, monkeypatch, 0.0, 0.0, ["cpu0 0 0 0 0 0 0 0 0 0 0"])
    still = counters(tmp_path, monkeypatch, 1.0, 0.5, ["cpu0 0 0 0 0 0 0 0 0 0 0"])
    renumbered = counters(tmp_path, monkeypatch, 1.0, 0.5, ["cpu0 50 0 0 50 0 0 0 0 0 0"])
    assert still.usage_since(before, {0}) is None
    assert renumbered.usage_since(before, {4}) is None


def test_the_process_moves_only_to_a_core_that_is_clearly_freer():
    assert CpuUsage(1.0, {0: 0.0, 1: 0.6, 2: 0.1, 3: 0.9}).least_busy_cores(3, in_use={0}) == {
        0,
        1,
        3,
    }
    assert CpuUsage(0.5, {0: 0.0, 1: 1.0}).least_busy_cores(1, in_use={0}) == {1}
    assert CpuUsage(0.6, {0: 0.0, 1: 0.8}).least_busy_cores(1, in_use={0}) == {0}
    assert CpuUsage(0.5, {0: 0.0, 1: 0.0}).least_busy_cores(1, in_use={1}) == {1}
