"""The one finder of training state."""

import copy
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim import lr_scheduler

from nbdist.engine.training import state


def names(**variables):
    found = state.named(variables).found
    for item in found:
        assert eval(item.name, variables) is item.value and item.name.startswith(item.variable)
    return {item.name: item.kind.value for item in found}


class Average:
    def __init__(self, **parts):
        vars(self).update(parts)

    state_dict = load_state_dict = dict


def test_state_is_named_wherever_it_is_held():
    @dataclass(slots=True)
    class Trainer:
        _optimizers: list
        extras: dict
        optimizers = property(lambda self: self._optimizers)

    hidden, bound = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(hidden.parameters(), 1)
    chain = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)])
    extras = {"lr": chain, 2: torch.amp.GradScaler("cpu"), "ema": Average(helper=Average())}
    assert names(
        trainer=Trainer([optimizer], extras),
        step=lambda: hidden,
        call=functools.partial(print, bound.forward),
    ) == {
        "trainer.optimizers[0]": "optimizer",
        "trainer.extras['lr']": "scheduler",
        "trainer.extras[2]": "scaler",
        "trainer.extras['ema']": "object",
        "step.__closure__[0].cell_contents": "model",
        "call.args[0].__self__": "model",
    }


def test_a_model_is_listed_once_by_its_plainest_name():
    net = nn.Sequential(nn.Linear(1, 1))
    net.optimizer = torch.optim.SGD(net.parameters(), 1)
    holder = SimpleNamespace(wrapped=nn.DataParallel(net))
    found = names(_=net, layer=net[0], holder=holder, net=net, again=net)
    assert found == {"net": "model", "net.optimizer": "optimizer"}
    assert state.unwrap(holder.wrapped) is net


def test_long_containers_are_searched_only_if_they_hold_state():
    members = [SimpleNamespace(model=nn.Identity()) for _ in range(100)]
    mixed = {**dict.fromkeys(range(50)), "model": nn.Identity(), **dict.fromkeys(range(50, 99))}
    assert len(names(members=members, mixed=mixed, rows=[{"x": [1]}] * 10**6)) == 101


def test_odd_objects_are_borne_and_none_of_their_code_runs():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise SystemExit

        __iter__ = __len__ = __eq__ = __getattribute__

    def unfilled():
        return later

    loop, array = [], torch.ones(2).numpy()
    loop.append(loop)
    half = nn.Linear.__new__(nn.Linear)
    odd = [Touchy(), unfilled, loop, half, lambda: array]
    later = [item.name for item in state.named({"odd": odd}).found]
    assert later == ["odd[3]"]


def test_layouts(pool):
    def look(_):
        from torch.distributed.fsdp import fully_shard

        net, own, sharded = (nn.Linear(2, 2) for _ in range(3))
        trainer = SimpleNamespace(wrapped=nn.parallel.DistributedDataParallel(net))
        fully_shard(sharded)
        optimizer = torch.optim.SGD(net.parameters(), 1)
        both = torch.optim.SGD([*net.parameters(), *sharded.parameters()], 1)
        sharded(torch.ones(2))
        named = state.named(locals())
        return {item.name: named.layout(item.value).name for item in named.found}

    replicated = dict.fromkeys(["net", "optimizer"], "REPLICATED")
    assert pool.run(look)[0] == dict(own="OWN", sharded="SHARDED", both="SHARDED", **replicated)


def test_the_heap_has_what_no_variable_reaches(pool):
    def look(_):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model.register_buffer("cache", torch.ones(2), persistent=False)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.eye(2)).sum().backward()
        optimizer.step()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        hidden = [{"in": (copy.deepcopy(model), torch.amp.GradScaler("cpu"))}]
        average, scaler = hidden[0]["in"]
        scaler.scale(torch.ones(1))
        found = state.find()
        trained, parameters = ({id(t) for t in f()} for f in (found.trained, found.parameters))
        moment = optimizer.state[model[0].weight]["exp_avg"]
        return (
            (optimizer in found.optimizers, scheduler in found.schedulers, scaler in found.scalers),
            [
                id(t) in trained
                for t in (model[0].weight, moment, model[1].running_var, scaler._scale)
            ],
            [id(t) in trained for t in (model.cache, average[0].weight)],
            id(average[0].weight) in parameters,
        )

    assert pool.run(look)[0] == ((True,) * 3, [True] * 4, [False] * 2, True)
