"""The side thread never waits for the GPU."""

import torch

from nbdist.engine import holdings


def test_the_cache_is_freed_on_the_main_thread_and_not_behind_a_stuck_collective(monkeypatch):
    freed, main = [], []
    monkeypatch.setattr(holdings, "free_cache", freed.append)

    def freed_once_main_is_idle():
        while main:
            main.pop()()
        return len(freed)

    cache = holdings.Cache(torch.device("cpu"), main.append)
    cache.free_soon()
    cache.free_soon()
    assert not freed
    cache.hold(True)  # The call that was running has failed.
    assert freed_once_main_is_idle() == 0
    cache.hold(False)
    assert freed_once_main_is_idle() == 1
    cache.hold(False)
    assert freed_once_main_is_idle() == 1
