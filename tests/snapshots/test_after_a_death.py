"""The snapshot that nbdist takes when a rank dies, and the way back that the error gives."""

import re

import pytest

from tests.snapshots.cells import STATE

RANKS = 3


def lines_in(error):
    return re.findall(r"^ +(%nbdist rollback .*|nbdist\.rollback.*)", error, re.MULTILINE)


@pytest.mark.parametrize("dead", [(0,), (1, 2)])
def test_a_ddp_run_goes_on_after_building_again(kernel, training, dead):
    training.build()
    training.train(3)
    warm = training.mark(buffers=False)
    error = training.kill(*dead)
    assert "after 3 optimizer steps" in error and re.search("random state of rank.* is lost", error)
    (line,) = lines_in(error)
    assert "there is no `model`" in kernel.run(line, raises="UsageError").stderr
    training.build("seed=1")
    said = kernel.run(line).stdout
    assert "random state was lost" in said and "scheduler.step()" not in said
    assert training.mark(buffers=False) == warm
    training.train(2)
    assert len({mark for mark, *_ in training.mark(buffers=False)}) == 1


@pytest.mark.parametrize("is_each_step", [True, False])
def test_a_death_before_the_schedulers_step_is_told(kernel, training, is_each_step):
    training.build()
    training.on_ranks(by_epoch := "by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    training.train(3)
    step = "model(torch.ones(8, 8)).sum().backward(); optimizer.step()\n"
    epoch = "" if is_each_step else f"{step}{step}scheduler.step()\n"
    error = training.on_ranks(f"{epoch}{step}die(1)", "RankDiedError").traceback
    training.build()
    training.on_ranks(by_epoch)
    said = kernel.run(*lines_in(error)).stdout
    assert ("`scheduler.step()`" in said) == is_each_step and "by_epoch.step" not in said


def test_a_second_death_does_not_cost_the_first_snapshot(kernel, training):
    training.build()
    kernel.run("%nbdist snapshot mine")
    training.train(2)
    warm = training.mark(buffers=False)
    training.kill(2)
    training.build("seed=1")
    assert lines_in(training.kill(1)) == ["%nbdist rollback death-2", "%nbdist rollback death-1"]
    training.build()
    kernel.run("%nbdist rollback death-1")
    assert training.mark(buffers=False) == warm
    training.train(1)
    training.kill(0)
    assert training.listed() == ["mine", "death-2", "death-3"]


def test_survivors_that_are_a_step_apart_are_saved_and_others_are_not(kernel, training):
    training.build()
    training.train(1)
    training.on_ranks("model(torch.ones(8, 8)).sum().backward()\nif rank == 1: optimizer.step()")
    ahead = training.mark(buffers=False)[1]
    said = training.on_ranks("die(2)", "RankDiedError").text
    assert "resync" not in said
    training.build()
    kernel.run(*lines_in(said))
    assert training.mark(buffers=False) == [ahead] * RANKS

    training.on_ranks("model.module[0].weight.data += rank")
    assert "`model` differs between the survivors" in training.kill(2)
    assert training.listed() == ["death-1"]


def test_a_sharded_run_goes_back_to_its_last_snapshot(kernel, training):
    training.build("'fsdp2'")
    error = training.kill(1)
    assert "is sharded" in error and "nbdist.snapshot()" in error and not lines_in(error)
    training.build("'fsdp2'")
    warm = training.train(2)
    training.on_ranks("nbdist.snapshot()")
    training.train(1)
    (line,) = lines_in(training.kill(0))
    training.build("'fsdp2', seed=3")
    kernel.run(line)
    assert training.mark() == warm


def test_a_functions_own_model_is_saved_too(kernel, training):
    kernel.run(f"""
def run(local_rank, line):
    {STATE} = build()
    if line:
        eval(line)
        return scheduler.last_epoch
    train({STATE}, 2)
    die(1)
""")
    (line,) = lines_in(kernel.run("pool.run(run, '')", raises="RankDiedError").traceback)
    assert kernel.eval(f"list(pool.run(run, {line!r}))") == [2] * RANKS


def test_the_notebooks_objects_go_to_the_new_rank_and_a_steps_own_do_not_count(kernel, training):
    kernel.run(f"""
scaler = torch.amp.GradScaler("cpu", init_scale=8)
def step():
    scratch = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1)); scaler.update(4.0); train({STATE}, 1)
    die(1)
""")
    training.build()
    (line,) = lines_in(training.on_ranks("step()", "RankDiedError").traceback)
    kernel.run('scaler = torch.amp.GradScaler("cpu", init_scale=8)')
    training.build()
    kernel.run(line)
    assert kernel.ranks("scaler.get_scale()") == [4] * RANKS


def test_a_death_in_a_snapshot_leaves_the_one_before(kernel, training):
    training.build("'fsdp2'")
    warm = training.train(1)
    training.on_ranks("nbdist.snapshot(); nbdist.snapshot()")
    training.train(1)
    training.on_ranks(
        "from nbdist.engine.snapshots import parts\n"
        "if rank == 1: parts.write_manifest = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "nbdist.snapshot()",
        raises="RankDiedError",
    )
    training.build("'fsdp2'")
    kernel.run("%nbdist rollback")
    assert training.mark() == warm


@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_a_snapshot_of_the_survivors_alone_is_refused(kernel, training, how):
    training.build(repr(how))
    kernel.run("%nbdist snapshot")
    training.kill(1)
    before = training.listed()
    assert "rank 1 lost `model`" in kernel.run("%nbdist snapshot", "UsageError").stderr
    assert training.listed() == before


def test_a_rollback_that_would_part_the_replicas_is_refused(kernel, training):
    training.build()
    training.on_ranks(f"if rank == 1: del {STATE}")
    kernel.run("%nbdist snapshot")
    training.build("seed=1")
    assert "on rank 1, `model` was missing" in kernel.run("%nbdist rollback", "UsageError").stderr


def test_a_leftover_sharded_model_does_not_cost_the_replicated_one(kernel, training):
    training.on_ranks("old = build('fsdp2')")
    training.build()
    training.train(2)
    warm = training.mark(buffers=False)
    error = training.kill(1)
    assert "`old[0]` is sharded" in error
    training.build("seed=1")
    kernel.run(*lines_in(error))
    assert training.mark(buffers=False) == warm


def test_the_line_for_a_function_works_beside_an_older_global_model(kernel, training):
    training.build()
    training.train(3)
    kernel.run("""
def run(local_rank, line):
    net, sgd, steps = build()
    if line:
        eval(line)
        return steps.last_epoch
    train(net, sgd, steps, 2)
    die(1)
""")
    error = kernel.run("pool.run(run, '')", raises="RankDiedError").traceback
    assert "3 of `optimizer`, 2 of `sgd`" in error
    assert kernel.eval(f"list(pool.run(run, {lines_in(error)[0]!r}))") == [2] * RANKS


def test_an_untrained_model_does_not_replace_one_that_was_restored(kernel, training):
    training.build()
    training.train(2)
    warm = training.mark(buffers=False)
    training.kill(2)
    training.build()
    kernel.run("%nbdist rollback death-1")
    training.build("seed=1")
    assert lines_in(training.kill(1)) == ["%nbdist rollback death-2", "%nbdist rollback death-1"]
    training.build()
    kernel.run("%nbdist rollback death-1")
    assert training.mark(buffers=False) == warm


def test_building_again_does_not_cost_a_moving_average(kernel, training):
    make = """
import types
average = {key: p.detach().clone() for key, p in model.named_parameters()}
keeper = types.SimpleNamespace(n=0, shadow=[p.detach().numpy().copy() for p in model.parameters()])
flat, best, history = nn.utils.parameters_to_vector(model.parameters()).detach(), 9.0, []"""
    shadows = "[*average.values(), *keeper.shadow, flat, *history[0].values()]"
    training.build()
    training.on_ranks(f"""{make}
history.append({{key: t.clone() for key, t in average.items()}})
keeper.n, best = 20, 0.5
for _ in {shadows}: _[:] = 7""")
    error = training.kill(0)
    assert "`average`, `keeper.shadow`, `flat`, `history`" in error
    training.build("seed=1")
    training.on_ranks(make)
    assert "were: keeper.n = 20; best = 0.5." in kernel.run(*lines_in(error)).stdout
    assert all(kernel.ranks(f"all((t == 7).all() for t in {shadows})"))
    training.on_ranks("del average, keeper, flat, history")


def test_a_lazy_layer_that_was_never_called_costs_no_snapshot(kernel, training):
    training.build()
    training.on_ranks("lazy = nn.LazyLinear(2)")
    warm = training.mark(buffers=False)
    kernel.run("%nbdist snapshot")
    kernel.run("%nbdist rollback")
    error = training.kill(1)
    training.build("seed=1")
    training.on_ranks("lazy = nn.LazyLinear(2)")
    kernel.run(*lines_in(error))
    assert training.mark(buffers=False) == warm


def test_building_again_does_not_replace_the_snapshot_that_a_sharded_run_needs(kernel, training):
    build = f"{STATE} = build('fsdp2')\nnbdist.snapshot()"
    training.on_ranks(build)
    warm = training.train(2)
    training.on_ranks("nbdist.snapshot()")
    (line,) = lines_in(training.kill(1))
    training.on_ranks(f"{build}\nnbdist.snapshot()\nnbdist.snapshot()")
    assert lines_in(training.kill(1))[1:] == [line]
    training.on_ranks(build)
    kernel.run(line)
    assert training.mark() == warm
    training.on_ranks("nbdist.snapshot()")
    assert training.listed() == ["death-2", "unnamed"]


def test_a_best_model_that_building_again_set_to_none_has_a_way_back(kernel, training):
    build = f"{STATE} = build()\nbest, score = None, 9.0"
    training.on_ranks(build)
    training.train(1)
    training.on_ranks("import copy\nbest, score = copy.deepcopy(model.module), 0.5")
    bias = kernel.ranks("best[0].bias.tolist()")
    (line,) = lines_in(training.kill(1))
    training.on_ranks(build)
    refusal = kernel.run(line, raises="UsageError").stderr
    assert "Give it any Sequential" in refusal
    assert "score = 0.5" in kernel.run(refusal.rpartition("rest: ")[2]).stdout
    training.on_ranks("best = network()")
    kernel.run(line)
    assert kernel.ranks("best[0].bias.tolist()") == bias


def test_a_copy_that_only_the_dead_rank_kept_up_is_told_to_be_old(kernel, training):
    build = f"{STATE} = build()\nkept = None"
    keep = "if rank == 0: kept = {k: v.clone() for k, v in model.module.state_dict().items()}"
    training.on_ranks(f"{build}\ntrain({STATE}, 1)\n{keep}")
    error = training.kill(1, 2)
    assert "out of date" not in error
    training.on_ranks(build)
    kernel.run(*lines_in(error))
    training.on_ranks(f"train({STATE}, 1)\n{keep}")
    assert "`kept` has not changed since it came from rank 0" in training.kill(0, 2)
    training.on_ranks("kept = None")


@pytest.mark.parametrize("only", ["", " --only members"])
def test_an_ensemble_comes_back_whole_though_a_loop_named_its_last(kernel, training, only):
    build = "members = [build(seed=seed) for seed in range(2)]"
    training.on_ranks(f"{build}\nfor {STATE} in members: train({STATE}, 1)")
    marks = kernel.ranks(read := "[mark(*member, buffers=False) for member in members]")
    (line,) = lines_in(training.kill(0))
    training.on_ranks(build)
    assert "same object" not in kernel.run(line + only).stdout
    assert kernel.ranks(read) == marks


def test_the_way_back_is_not_a_snapshot_of_plain_values(kernel, training):
    training.build("'fsdp2'")
    training.on_ranks("count = 1\nnbdist.snapshot('good')\nnbdist.snapshot('plain', only='count')")
    assert "Snapshot `good`" in training.kill(1)


def test_a_sweep_goes_on_after_a_death_with_its_best_copy_and_its_average(kernel, training):
    build = f"{STATE} = build()\nbest, mean = (copy.deepcopy(model.module) for _ in range(2))"
    training.on_ranks(f"import copy\n{build}\nnbdist.snapshot('warm')")
    start = kernel.ranks("mean[0].bias.tolist()")
    trial = f"train({STATE}, 2)\nbest = copy.deepcopy(model.module)\nmean[0].bias.data += 1"
    best = kernel.ranks(f"{trial}\nbest[0].bias.tolist()")
    (line,) = lines_in(training.kill(1))
    training.on_ranks(f"import copy\n{build}")
    kernel.run(line)
    kernel.run("%nbdist rollback warm")
    assert kernel.ranks("best[0].bias.tolist()") == best
    assert kernel.ranks("mean[0].bias.tolist()") == start


def test_a_generator_that_all_ranks_share_stays_shared(kernel, training):
    build = f"""{STATE} = build()
shuffle, noise = torch.Generator().manual_seed(0), numpy.random.default_rng(rank)
counts = {{"step": 0}}"""
    draw = "torch.rand(1, generator=shuffle).item(), noise.random()"
    training.on_ranks(f"{build}\ntrain({STATE}, 1)\ncounts['step'] += 1")
    first = kernel.ranks(draw)
    training.kill(1)
    training.on_ranks(build)
    assert "counts['step'] = 1" in kernel.run("%nbdist rollback").text
    shared, own = zip(*kernel.ranks(draw), strict=True)
    assert len(set(shared)) == 1 and shared[0] != first[0][0]
    assert len(set(own)) == len(own)
    training.on_ranks("del shuffle, counts")


def test_the_way_back_leaves_out_a_sharded_optimizers_part(kernel, training):
    build = """from torch.distributed.optim import ZeroRedundancyOptimizer
model = build()[0]
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)"""
    training.on_ranks(f"{build}\ntrain({STATE}, 2)")
    trained = kernel.ranks(bias := "model.module[0].bias.tolist()")
    error = training.kill(1)
    assert "What is not sharded, and only that" in error
    assert (
        "roll back if the death's error said so"
        in training.on_ranks("model", "RankError").traceback
    )
    training.on_ranks(build)
    kernel.run(re.search(r"%nbdist rollback \S+", error)[0])
    assert kernel.ranks(bias) == trained


def test_a_rollback_to_a_rebuilds_own_snapshot_names_the_trained_one(kernel, training):
    build = f"{STATE} = build()\nnbdist.snapshot()"
    training.on_ranks(build)
    training.train(2)
    warm = training.mark(buffers=False)
    (line,) = lines_in(training.kill(1))
    training.on_ranks(build)
    assert line in kernel.run("%nbdist rollback").stdout
    kernel.run(line)
    assert training.mark(buffers=False) == warm
    assert "never restored" not in kernel.run("%nbdist rollback").stdout
