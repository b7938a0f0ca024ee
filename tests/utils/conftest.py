import os
import sys

import pytest

from sonant.utils import parallel
from sonant.utils.parallel import CpuGovernor, CpuUsage


@pytest.fixture
def leave_free(monkeypatch):
    """A function that reports to a new governor how many cores other programs have left free."""
    if sys.platform != "linux":
        pytest.skip("only Linux reports the use of its cores in this way")
    governor, cores = CpuGovernor(), os.sched_getaffinity(0)
    monkeypatch.setattr(governor, "_start", lambda: None)
    monkeypatch.setattr(parallel, "_governor", governor)

    def report(available, intervals=5):
        for _ in range(intervals):
            governor._adapt(CpuUsage(available, dict.fromkeys(cores, 0.0)))

    yield report
    governor._adapt(None)
