import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sonant.utils import parallel
from sonant.utils.parallel import (
    CpuCounters,
    CpuGovernor,
    CpuUsage,
    ThreadRequest,
    adaptive_threads,
    core_count,
    current_core,
    has_one_core,
    torch_threads,
    with_adaptive_threads,
)


@pytest.fixture
def set_threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def placement(thread=0):
    return os.sched_getaffinity(thread), os.sched_getscheduler(thread)


@pytest.mark.parametrize(
    ("threads", "available", "granted"),
    [(2, 1.9, 2), (2, 1.4, 1), (2, 0.3, 1), (8, 7.0, 7), (8, 15.0, 8), (16, 11.9, 12)],
)
def test_inference_takes_a_thread_for_each_free_core(
    threads, available, granted, leave_free, set_threads
):
    set_threads(threads)
    with adaptive_threads(exact=False):
        leave_free(available)
        parallel.refresh_threads()
        assert torch.get_num_threads() == granted
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == threads
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("threads", "exact", "available", "spare"),
    [
        (4, False, 4.0, 3),
        (4, False, 3.0, 2),
        (4, False, 1.0, 1),
        (1, False, 4.0, 0),
        (4, True, 4.0, 0),
    ],
)
def test_only_inference_on_several_threads_has_some_to_spare(
    threads, exact, available, spare, leave_free, set_threads
):
    set_threads(threads)
    with adaptive_threads(exact=exact):
        leave_free(available)
        assert parallel.spare_threads() == spare
    assert parallel.spare_threads() == 0


def test_callers_at_the_same_time_divide_the_free_cores(leave_free, set_threads):
    set_threads(4)
    with adaptive_threads(exact=False), ThreadPoolExecutor(1) as pool:
        pool.submit(adaptive_threads(exact=False)(lambda: None)).result()
        leave_free(6.0, intervals=1)
        parallel.refresh_threads()
        assert torch.get_num_threads() == 3


def test_a_core_is_given_up_at_once_and_taken_back_after_a_while(leave_free):
    with torch_threads(2):
        leave_free(2.0)
        assert not has_one_core()
        leave_free(1.0, intervals=1)
        assert has_one_core()
        leave_free(2.0, intervals=1)
        assert not has_one_core()  # That was only a moment's work.
        leave_free(1.0)
        leave_free(2.0, intervals=2)
        assert has_one_core()
        leave_free(2.0, intervals=2)
        assert not has_one_core()


def test_a_generators_reader_keeps_its_threads(leave_free, set_threads):
    @with_adaptive_threads
    def counts():
        for available in (1.0, 3.0, 3.0):
            leave_free(available)
            yield torch.get_num_threads()

    set_threads(3)
    assert [(count, torch.get_num_threads()) for count in counts()] == [(3, 3), (1, 3), (3, 3)]


def test_training_keeps_its_threads_and_moves_them_to_the_free_cores_and_back(leave_free):
    usual, cores = placement(), core_count()
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(threading.get_native_id).result()
        with torch_threads(2):
            leave_free(1.0)
            with adaptive_threads(exact=False):  # As when training transcribes its validation data.
                assert torch.get_num_threads() == 2
            assert len(placement()[0]) == 1 and placement()[1] == os.SCHED_BATCH
            assert placement(bystander) == usual and core_count() == cores
            leave_free(2.0)
            assert placement() == usual
            leave_free(1.0)
            with ThreadPoolExecutor(1) as late_pool:
                late = late_pool.submit(threading.get_native_id).result()
                leave_free(1.0)
                assert placement(late) == usual
        assert placement() == usual


def test_the_core_on_which_a_thread_runs_is_found(leave_free):
    def pinned_to(core):
        os.sched_setaffinity(0, {core})
        return current_core(threading.get_native_id())

    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(pinned_to, cores)) == cores


def test_the_governor_starts_when_needed_and_leaves_no_thread_behind(leave_free, monkeypatch):
    monkeypatch.setattr(parallel, "_POLL_SECONDS", (0.001, 0.002))
    monkeypatch.setattr(parallel, "_LINGER_SECONDS", 0.0)
    monkeypatch.setattr(
        CpuCounters, "usage_since", lambda _, __, cores: CpuUsage(1, dict.fromkeys(cores, 0))
    )
    watcher = CpuGovernor()
    watcher.set_request(ThreadRequest(1, is_deterministic=False))
    assert watcher._thread is None
    watcher.set_request(ThreadRequest(2, is_deterministic=False))
    thread = watcher._thread
    while watcher.granted_threads(2) == 2 and thread.is_alive():
        time.sleep(0.001)
    keeper = watcher._passive_wait._thread
    watcher.set_request(None)
    thread.join(30)
    assert not thread.is_alive() and not keeper.is_alive() and watcher.granted_threads(2) == 2


def test_nothing_is_changed_on_a_system_without_the_means(monkeypatch, tmp_path):
    monkeypatch.setattr(parallel, "_governor", watcher := CpuGovernor())
    monkeypatch.setattr(parallel, "_PROC_STAT", tmp_path / "missing")
    monkeypatch.setattr(parallel, "find_torch_symbol", lambda _: None)
    for name in ("sched_getaffinity", "sched_setaffinity", "SCHED_BATCH"):
        monkeypatch.delattr(os, name, raising=False)
    with torch_threads(2), adaptive_threads(exact=False), parallel.single_threaded():
        assert torch.get_num_threads() == 2 and not has_one_core() and core_count() > 0
    assert watcher._thread is None
