import sys
from types import SimpleNamespace

import pytest
import torch

from sodasr_plugin import threads


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux scheduler statistics")
@pytest.mark.parametrize(("user_setting", "expected_counts"), [(None, [4, 2, 1, 1, 4]), ("4", [4] * 5)])
def test_thread_count_follows_contention_unless_set_by_the_user(monkeypatch, request, user_setting, expected_counts):
    state = SimpleNamespace(now=0.0, wait_seconds=0.0)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(threads, "read_wait_seconds", lambda: state.wait_seconds)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if user_setting:
        monkeypatch.setenv("OMP_NUM_THREADS", user_setting)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(4)
    controller, counts = threads.ThreadCountController(), []
    for elapsed_seconds, wait_seconds in [(1, 0), (1, 0.5), (1, 0.5), (1, 0), (30, 0)]:
        state.now += elapsed_seconds
        state.wait_seconds += wait_seconds
        controller.update_thread_count()
        counts.append(torch.get_num_threads())
    assert counts == expected_counts
