import itertools
import operator
import os
import random
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch

import nbdist
from nbdist.engine import tasks
from nbdist.errors import TransferError


@pytest.fixture
def meet(tmp_path):
    """`meet()` on a rank returns once another rank has called it too."""
    path = tmp_path / "pipe"
    os.mkfifo(path)
    return lambda end: os.close(os.open(path, os.O_WRONLY if end else os.O_RDONLY))


def stashes(pool):
    return pool.run(lambda _: len(tasks.stash))


def test_results_are_in_input_order_and_stop_at_the_shortest(pool):
    assert list(pool.map(operator.mul, range(5000), itertools.repeat(3))) == [*range(0, 15000, 3)]
    assert list(pool.map(abs, [])) == []


def test_other_ranks_run_ahead_of_a_slow_item(pool, meet):
    def work(index):
        if index in (0, 20):  # The first item cannot end until the last has started.
            meet(index)
        return str(index), nbdist.get_rank()

    results = list(pool.map(work, range(21)))
    assert [text for text, _ in results] == [str(index) for index in range(21)]
    assert {rank for _, rank in results[1:]} == {1 - results[0][1]}


def test_slow_items_after_quick_ones_are_shared_out(pool, meet):
    def work(index):
        if index in (3, 40):  # Neither can end unless another rank has the other.
            meet(index == 3)
        return nbdist.get_rank()

    ranks = list(pool.map(work, range(41)))
    assert ranks[3] != ranks[40]


def test_tiny_items_share_calls_and_the_function_is_sent_once(pool):
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return self.calls

    before = pool._names._ledger.clock
    assert list(pool.map(Counter(), range(5000))).count(1) <= 2
    assert pool._names._ledger.clock - before < 500


def test_a_half_read_endless_map_blocks_nothing_and_is_freed(pool):
    before, source = stashes(pool), itertools.count()
    squares = pool.map(lambda x: x * x, source)
    assert list(itertools.islice(squares, 3000)) == [x * x for x in range(3000)]
    assert pool.run(lambda local_rank: local_rank) == [0, 1]
    assert list(pool.map(abs, [-1, -2])) == [1, 2]
    assert next(squares) == 3000**2
    assert next(source) < 200_000
    del squares
    assert stashes(pool) == before


def test_options_choose_the_ranks(pool3):
    assert set(pool3.options(ranks=[2]).map(lambda _: nbdist.get_rank(), range(50))) == {2}


def test_a_result_is_what_it_was_when_returned(pool):
    def fill(index, out=np.zeros(2)):  # noqa: B008
        out[:] = index
        return out

    assert [row[0] for row in pool.map(fill, range(300))] == list(range(300))


@pytest.mark.parametrize("size", [1, 2 << 20])
def test_an_item_is_what_it_was_when_the_input_gave_it(pool, size):
    def refilled(count):
        buffer = np.zeros(size)
        for index in range(count):
            buffer[-1] = index
            yield buffer

    count = 200 if size == 1 else 8
    assert list(pool.map(lambda buffer: buffer[-1], refilled(count))) == list(range(count))


def test_items_that_were_one_object_are_each_private(pool):
    assert set(pool.map(lambda box: box.append(1) or len(box), [[]] * 200)) == {1}


def test_a_failing_item_is_named_after_the_earlier_results(pool):
    seen = []
    with pytest.raises(nbdist.RankError, match=r"item 700 failed: rank \d raised Zero") as caught:
        seen.extend(pool.map(lambda x: x + 0 // (x - 700), itertools.count()))
    assert seen == list(range(700))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "x - 700" in str(caught.value)


def test_a_failure_stops_items_that_are_running(pool, meet):
    def work(index):
        meet(index)
        if index:
            threading.Event().wait()
        raise SystemExit(3)

    with pytest.raises(nbdist.RankError, match=r"item 0 failed.*SystemExit"):
        list(pool.map(work, range(2)))
    assert pool.run(lambda _: nbdist.all_reduce(1)) == [2, 2]


def test_an_error_in_the_input_comes_after_the_earlier_results(pool):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(pool.map(abs, (x + 0 // (x - 90) for x in range(100))))
    assert seen == list(range(90))


def test_what_cannot_travel_is_named(pool):
    with pytest.raises(TransferError, match=r"item 60.*lock"):
        list(pool.map(id, [*range(60), threading.Lock()]))
    with pytest.raises(nbdist.RankError, match=r"item 60 failed.*the result.*lock"):
        list(pool.map(lambda x: threading.Lock() if x == 60 else x, range(99)))


@pytest.mark.parametrize(
    "waits", [nbdist.barrier, lambda: nbdist.all_reduce(1), nbdist.local_rank_zero_only(os.getpid)]
)
def test_waiting_for_other_ranks_is_an_error(pool, waits):
    with pytest.raises(nbdist.RankError, match=r"pool\.run"):
        list(pool.map(lambda _: waits(), range(4)))


def test_an_item_has_no_input(pool):
    with pytest.raises(nbdist.RankError, match="EOFError"):
        list(pool.map(lambda _: input(), [0]))


def test_a_time_limit_stops_the_whole_map(pool):
    limited = pool.options(timeout=0.5)
    with pytest.raises(TimeoutError, match=r"0\.5 s"):
        list(limited.map(lambda _: threading.Event().wait(), range(9)))
    with pytest.raises(TimeoutError, match=r"0\.5 s"):
        sum(limited.map(abs, itertools.count()))
    assert list(pool.map(abs, [-1])) == [1]


def test_an_item_whose_rank_died_is_tried_again_only_on_request(pool3, tmp_path):
    def fragile(index, marker):
        if index == 70 and not marker.exists():
            marker.touch()
            os._exit(7)
        return index

    with pytest.raises(nbdist.RankDiedError, match=r"(?s)item.* failed.*code 7.*retries"):
        list(pool3.map(fragile, range(200), itertools.repeat(tmp_path / "a")))
    again = pool3.map(fragile, range(200), itertools.repeat(tmp_path / "b"), retries=1)
    assert list(again) == list(range(200))
    with pytest.raises(nbdist.RankDiedError, match="item 70 failed"):
        list(pool3.map(lambda x: x != 70 or os._exit(7), range(200), retries=1))
    assert pool3.run(lambda _: nbdist.all_reduce(1)) == [3, 3, 3]


def test_errors_can_take_the_place_of_results(pool, capsys):
    class Odd(Exception):
        def __init__(self, a, b):  # So it cannot be rebuilt from its args.
            super().__init__(a)

    def work(index):
        if index == 5:
            raise Odd(1, 2)
        if index == 6:
            raise SystemExit(1)
        return {7: threading.Lock()}.get(index, index + 0 // (index % 100))

    results = list(pool.map(work, range(300), errors="return"))
    failed = {i: type(r).__name__ for i, r in enumerate(results) if isinstance(r, Exception)}
    odd = {5: "RankError", 6: "RankError", 7: "TransferError"}
    assert failed == dict.fromkeys((0, 100, 200), "ZeroDivisionError") | odd
    assert all(result == index for index, result in enumerate(results) if index not in failed)
    assert "item 200 failed" in str(results[200].__cause__)
    assert "index % 100" in str(results[200].__cause__)
    assert "raised Odd" in str(results[5])
    assert capsys.readouterr().err.count("failed, and the map goes on") == 5


def test_a_trial_that_ran_out_of_memory_lets_go_of_it(pool):
    def trial(index, held=[]):  # noqa: B006
        if index % 2:
            return held[-1]() is None
        model = torch.nn.Linear(1, 1)
        model.cycle = [model]
        held.append(weakref.ref(model))
        raise torch.cuda.OutOfMemoryError

    assert list(pool.options(ranks=0).map(trial, range(8), errors="return"))[1::2] == [True] * 4


def test_it_does_so_though_a_probe_is_looking_at_it(pool):
    def trial(index, held=[]):  # noqa: B006
        from nbdist.engine import holdings, stack

        if index:
            return held[0]() is None
        model = torch.nn.Linear(1, 1)
        model.cycle = [model]
        held.append(weakref.ref(model))
        seen, freeing = threading.Event(), threading.Event()

        def once(module, name, first):
            def replacement(argument):
                setattr(module, name, original)
                first()
                return original(argument)

            original = getattr(module, name)
            setattr(module, name, replacement)

        once(holdings, "free_cache", freeing.set)
        once(stack, "visible", lambda: (seen.set(), freeing.wait()))
        seen.wait()
        raise torch.cuda.OutOfMemoryError

    assert list(pool.options(ranks=0).map(trial, range(2), errors="return"))[1] is True


@pytest.mark.parametrize("retries", [0, 1])
def test_a_death_is_one_items_error_once_its_retries_are_spent(pool3, tmp_path, retries):
    def fragile(index):
        if index == 170:
            with open(tmp_path / "tries", "a") as tries:
                tries.write("x")
            os._exit(7)
        return index

    results = list(pool3.map(fragile, range(400), retries=retries, errors="return"))
    death = results.pop(170)
    assert isinstance(death, nbdist.RankDiedError) and "item 170 failed" in str(death)
    assert results == [*range(170), *range(171, 400)]
    assert (tmp_path / "tries").read_text() == "x" * (retries + 1)


def test_metrics_say_which_call_and_item_logged_them(pool):
    def trial(index):
        for _ in range(2):
            nbdist.log(loss=index)

    one, before = pool.options(ranks=0), len(pool.metrics)
    one.run(trial)
    list(pool.map(trial, range(50)))
    one.run(lambda _: nbdist.log(loss=0))
    list(pool.map(lambda _: nbdist.log(step=9, item=8, call=7, rank=6), [0]))
    first, second, *rows, third, own = pool.metrics[before:]
    assert [row["step"] - first["step"] for row in (second, third)] == [1, 2]
    assert first["item"] is third["item"] is None
    assert {row["call"] for row in rows} == {first["call"] + 1} == {third["call"] - 1}
    assert sorted((r["item"], r["step"], r["loss"]) for r in rows) == [
        (index, step, index) for index in range(50) for step in range(2)
    ]
    assert own == {"step": 9, "item": 8, "call": 7, "rank": 6}


def test_a_map_outlives_a_rank_that_another_call_killed(pool3):
    results = pool3.map(abs, range(500))
    with pytest.raises(nbdist.RankDiedError):
        pool3.options(ranks=[0]).run(lambda _: os._exit(1))
    assert list(results) == list(range(500))


def draw(_):
    return np.random.rand(), torch.rand(1).item(), random.random()


def test_draws_differ_by_default_and_follow_the_item_with_a_seed(pool):
    first, second = (list(pool.options(ranks=[r]).map(draw, range(40), seed=1)) for r in (0, 1))
    assert first == second == list(pool.map(draw, range(40), seed=1))
    others = [*pool.map(draw, range(40), seed=2)]
    others += [next(pool.options(ranks=[r]).map(draw, [0])) for r in (0, 1)]
    assert len({number for numbers in first + others for number in numbers}) == 3 * 82


def test_a_seeded_map_leaves_the_ranks_own_streams_alone(pool):
    def states(_):
        return np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), random.getstate()

    before = pool.run(states)
    list(pool.map(draw, range(9), seed=0))
    assert pool.run(states) == before


def test_map_refuses_bad_arguments(pool):
    with pytest.raises(TypeError, match="function"):
        pool.map([1], abs)
    with pytest.raises(TypeError, match="iterate"):
        pool.map(abs)
    with pytest.raises(ValueError, match="seed"):
        pool.map(abs, [1], seed=-1)
    with pytest.raises(ValueError, match="retries"):
        pool.map(abs, [1], retries="2")
    with pytest.raises(ValueError, match='"raise" or "return"'):
        pool.map(abs, [1], errors="ignore")


def test_map_reduce_folds_from_the_left_in_input_order(pool, meet):
    def word(index, *, letter):
        if index in (0, 5):
            meet(index)
        return f"{letter}{index}"

    lists = {
        "args_list": [(i,) for i in range(6)],
        "kwargs_list": [{"letter": c} for c in "abcdef"],
    }
    assert pool.map_reduce(word, "({}{})".format, "", **lists) == "((((((a0)b1)c2)d3)e4)f5)"
    assert pool.map_combine(word, "-".join, **lists) == "a0-b1-c2-d3-e4-f5"


def test_transfer_functions_run_on_the_rank_around_f(pool):
    results = pool.map_combine(
        lambda x, pid: (x + 1, pid),
        list,
        lambda x: ((x * 10,), {"pid": os.getpid()}),
        lambda result: (-result[0], result[1] == os.getpid()),
        args_list=((x,) for x in range(3)),
    )
    assert results == [(-1, True), (-11, True), (-21, True)]
    with pytest.raises(nbdist.RankError, match=r"must return \(args, kwargs\)"):
        pool.map_combine(abs, list, lambda x: x, args_list=[(1,)])


def test_the_number_of_batches(pool):
    assert pool.map_reduce(lambda: 2, operator.add, 1, number_of_batches=5) == 11
    assert pool.map_reduce(dict, operator.or_, {}, kwargs_list=[{"a": 1}]) == {"a": 1}
    assert pool.map_reduce(abs, operator.add, "start", args_list=[]) == "start"
    assert pool.map_combine(abs, tuple, number_of_batches=0) == ()
    with pytest.raises(ValueError, match="args_list, kwargs_list or number_of_batches"):
        pool.map_reduce(abs, operator.add, 0)
    with pytest.raises(ValueError, match="args_list gives 1, kwargs_list gives 2"):
        pool.map_combine(abs, list, args_list=[()], kwargs_list=[{}, {}])
    with pytest.raises(ValueError, match="args_list gives 1, number_of_batches gives 3"):
        pool.map_combine(abs, list, args_list=[(1,)], number_of_batches=3)


def test_a_fold_over_large_results_holds_few_of_them(pool):
    def held(process):
        return process.memory_info().vms

    def fold(state, block):
        return state[0] + int(block[-1]), max(state[1], held(psutil.Process()))

    before = held(psutil.Process())
    count, peak = pool.map_reduce(
        lambda: np.ones(16 << 20, "u1"), fold, (0, 0), number_of_batches=64
    )
    assert count == 64
    assert peak - before < 400 << 20
