"""`%%prun --now`, pauses and stops, between the steps of a job in a real kernel."""

import pytest

LOOP = """
model = DDP(network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
done, lr = 0, 0.1
for step in steps():
    x = torch.randn(8, 4)
    model(x).square().mean().backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    done += 1
"""
IN_A_FUNCTION = """
def train(rate):
    net, group, count = DDP(network()), dist.new_group(), 0
    own = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in steps():
        net(torch.randn(8, 4)).sum().backward()
        dist.barrier(group)
        own.step()
        count += 1
    return rate
train(1)
"""


def agree(values):
    return values == values[:1] * len(values)


def test_a_look_runs_where_the_step_is_complete_on_every_rank(jobs):
    jobs.start(LOOP)
    seen = []
    for _ in range(10):
        found = jobs.look("dist.barrier(); step + 1, done, scheduler.last_epoch")
        assert agree(found) and agree(found[0])
        seen.append(found[0][0])
    assert seen == sorted(set(seen))
    assert jobs.kernel.run("%%prun --now --reduce sum --ranks 1\nrank").value == "1"
    assert jobs.kernel.eval("list(pool.options(now=True).run(lambda _: done > 0))") == [True] * 2
    jobs.finish()
    jobs.kernel.run("%%prun --now\nlr = 3")  # With no job, it is an ordinary cell.
    assert jobs.kernel.ranks("lr") == [3, 3]


SHAPES = {
    "accumulation": "for micro in range(3): a(x).sum().backward()\n    first.step(); second.step()",
    "a loop over optimizers": "a(x).sum().backward()\n    for o in (first, second): o.step()",
    "two passes": "a(x).sum().backward(); first.step()\n    b(x).sum().backward(); second.step()",
    "a closure": "first.step(lambda: a(x).sum().backward())",
    "skipped steps": "scaler.scale(a(x).sum() / 0).backward(); scaler.step(first); scaler.update()",
    "a compiled model": "compiled(x).sum().backward(); first.step()",
    "a compiled optimizer": "a(x).sum().backward(); compiled_step()",
    "a pause point": "begun -= 1; nbdist.pause_point(); begun += 1",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_boundaries_in_loops_of_other_shapes(jobs, shape):
    jobs.start(f"""
a, b, x, scaler = DDP(network()), DDP(network()), torch.ones(2, 4), torch.amp.GradScaler("cpu")
first, second = (torch.optim.SGD(net.parameters(), lr=0) for net in (a, b))
compiled, compiled_step = (torch.compile(f, backend='eager') for f in (a, first.step))
begun = ended = 0
for _ in steps():
    begun += 1
    {SHAPES[shape]}
    ended += 1
""")
    for _ in range(4):
        found = jobs.look("begun, ended")
        assert agree(found) and agree(found[0])
    jobs.finish()


def test_a_change_on_some_ranks_only_is_told(jobs):
    jobs.start(LOOP)
    for flags, code in [
        ("--ranks 1", "model.module[0].weight.data += 1"),
        ("", "if rank: optimizer.param_groups[0]['lr'] = 0.05"),
    ]:
        said = jobs.kernel.run(f"%%prun --now {flags}\n{code}").text
        assert "did not do the same on rank 1" in said
        assert "differ" not in jobs.kernel.run(f"%%prun --now\n{said.strip().split(': ')[-1]}").text
    jobs.finish()


def test_a_helper_that_rebinds_a_name_of_the_jobs_is_told(jobs):
    jobs.start(f"def helper():\n    global lr\n    lr = 7\n{LOOP}")
    assert "keeps its own `lr`" in jobs.kernel.run("%%prun --now\nhelper()").text
    jobs.finish()


def test_an_edit_after_a_forward_pass_reaches_a_sharded_model(jobs):
    jobs.start("""
from torch.distributed.fsdp import fully_shard
model, x = fully_shard(network()), torch.ones(2, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in steps(): model(x).sum().backward(); optimizer.step()
""")
    jobs.look("with torch.no_grad(): model(x); model[0].bias.fill_(7)")
    assert jobs.look("model[0].bias.full_tensor().tolist()") == [[7] * 8] * 2
    jobs.finish()


def test_helpers_read_the_jobs_locals_and_a_name_with_two_meanings_is_told(jobs):
    jobs.start(f"net = 'old'\n{IN_A_FUNCTION}")
    jobs.look("def counted(): return count\ndef which(): return net")
    assert agree(jobs.look("counted()"))
    cell = jobs.kernel.run("%%prun --now\nwhich()")
    assert "'old'" in cell.text and "read the global one" in cell.text
    jobs.finish()


def test_a_name_that_the_job_uses_later_is_the_jobs(jobs):
    jobs.start("""
import contextlib
with contextlib.redirect_stderr(None):
    for _ in steps():
        nbdist.pause_point()
        if "armed" in globals(): tally = 0
""")
    jobs.look("tally, armed = 0, True")
    said = jobs.kernel.run("%%prun --now\nimport sys\ntally = 9\nsys.stderr.write('seen');").text
    assert "keeps its own `tally`" in said and "seen" in said
    jobs.finish()


def test_a_stop_waits_for_a_librarys_import(kernel):
    (library := kernel.folder / "site-packages").mkdir()
    (library / "slow.py").write_text(
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [2])\nprint('importing')\n"
        "while not signal.sigpending(): pass\nsignal.pthread_sigmask(signal.SIG_UNBLOCK, [2])"
    )
    path = f"import sys; sys.path.append({str(library)!r})"
    cell = kernel.start(f"%%prun --ranks 0\n{path}\nimport slow\ntime.sleep(600)")
    kernel.until(lambda: "importing" in cell.text)
    kernel.interrupt()
    kernel.finish(cell, "KeyboardInterrupt")
    assert kernel.ranks("'slow' in sys.modules", "--ranks 0") == [True], cell.text


def test_another_job_queues_behind_a_paused_one(jobs):
    jobs.start(LOOP)
    jobs.kernel.run("%nbdist pause")
    cell = jobs.kernel.run("%%prun --background\ndone = 'second'")
    jobs.kernel.until(lambda: "behind a paused job" in cell.text)
    jobs.kernel.run("%nbdist resume")
    jobs.finish()
    assert jobs.kernel.ranks("done") == ["second"] * 2


def test_a_boundary_breaks_no_graph(kernel):
    code = """
weight = nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight])
weight.sum().backward()
def update():
    weight.data.mul_(2)
    nbdist.pause_point()
    return weight + 1
torch.compile(update, backend="eager", fullgraph=True)().tolist()
"""
    assert kernel.ranks(code) == [[3, 3]] * 2


def test_watch_shows_the_job_of_any_pool(jobs):
    jobs.start("for step in steps(): pass\nprint('the end'); rank", "--reduce sum")
    assert "%nbdist watch" in jobs.cell.value
    watching = jobs.kernel.start("%nbdist watch")
    jobs.kernel.until(lambda: "under way" in watching.stdout)
    (jobs.kernel.folder / "over").touch()
    assert jobs.kernel.finish(watching).value == "1" and "the end" in watching.stdout
    jobs.kernel.run("%%prun\nprint('no job')")
    assert "the end" in jobs.kernel.run("%nbdist watch").stdout


def test_ranks_that_step_at_different_rates_meet_where_their_collectives_do(jobs):
    jobs.start("""
for step in steps():
    weight = nn.Parameter(torch.ones(1))
    weight.sum().backward()
    for _ in range(1 + rank): torch.optim.SGD([weight]).step()
""")
    assert agree(jobs.look("step")) and agree(jobs.look("step"))
    jobs.finish()


def test_a_rank_that_has_finished_joins_the_look(jobs):
    jobs.start(
        "print('under way')\nwhile rank and not os.path.exists('over'): nbdist.pause_point()"
    )
    assert jobs.look("nbdist.all_reduce(rank + 1)") == [3, 3]
    jobs.finish()


def test_a_look_rebinds_only_what_it_declares(jobs):
    jobs.start(LOOP)
    cell = jobs.kernel.run("%%prun --now\nlr = 5\nfor x in 'ab': pass\nnew = 1\nlen = 0")
    assert "keeps its own `len`, `lr`. To rebind" in cell.text and "global len, lr" in cell.text
    assert jobs.look("new += 1\nlr, len(x), new") == [(0.1, 8, 2)] * 2
    assert not jobs.kernel.run("%%prun --now\nglobal lr\nlr = 5").text.strip()
    assert jobs.look("lr, new") == [(5, 2)] * 2
    jobs.finish()


def test_a_look_sees_and_rebinds_the_locals_of_the_loops_function(jobs):
    jobs.start(IN_A_FUNCTION, "--out rate")
    found = jobs.look("count, [rate for _ in 'a']")
    assert agree(found) and found[0][1] == [1]
    assert agree(jobs.kernel.eval("list(pool.options(now=True).pull('count'))"))
    jobs.look("rate = 2")
    assert jobs.look("rate, 'count' in globals()") == [(1, False)] * 2
    jobs.look("global rate; rate = 3")
    jobs.kernel.run("%%prun --now\nif rank: dist.barrier()", "DeadlockError")
    assert jobs.look("dist.barrier(group)") == [None] * 2
    jobs.finish()
    assert jobs.kernel.eval("list(rate)") == [3, 3]


@pytest.mark.parametrize(
    ("schedule", "overwrites"),
    [
        ("StepLR(optimizer, 10**9)", False),
        ("LambdaLR(optimizer, lambda _: 1)", True),
        ("OneCycleLR(optimizer, 0.1, 10**9, cycle_momentum=False)", True),
    ],
)
def test_a_rate_that_will_not_last_is_told(jobs, schedule, overwrites):
    jobs.start(LOOP.replace("ExponentialLR(optimizer, 0.9999)", schedule))
    cell = jobs.kernel.run("%%prun --now\noptimizer.param_groups[0]['lr'] = 1e-5")
    assert ("`scheduler` will overwrite" in cell.text) is overwrites
    jobs.look("0")
    assert (jobs.look("optimizer.param_groups[0]['lr']") != [1e-5] * 2) is overwrites
    jobs.finish()


def test_a_rate_that_a_rollback_brought_back_is_no_cells_setting(jobs):
    by_hand = "optimizer.param_groups[0]['lr'] *= 0.999"
    cell = jobs.start(LOOP.replace("optimizer.step()", f"{by_hand}; optimizer.step()"))
    jobs.kernel.run("%nbdist snapshot")
    (then,) = set(jobs.look("scheduler.last_epoch"))
    while jobs.look("scheduler.last_epoch")[0] == then:
        pass
    jobs.kernel.run("%nbdist rollback")
    while jobs.look("scheduler.last_epoch")[0] <= then:
        pass
    jobs.finish()
    assert "has overwritten" not in cell.text


def test_a_rate_that_the_loop_sets_by_hand_is_told_under_the_job(jobs):
    by_hand = "optimizer.param_groups[0]['lr'] = lr"
    cell = jobs.start(LOOP.replace("optimizer.step()", f"{by_hand}; optimizer.step()"))
    jobs.look("optimizer.param_groups[0]['lr'] = 1e-5")
    jobs.kernel.until(lambda: "has overwritten the learning rate of `optimizer`" in cell.text)
    jobs.finish()


def test_a_looks_mistakes_end_the_look_and_not_the_job(jobs):
    kernel = jobs.kernel
    jobs.start(LOOP)
    kernel.run("%%prun --now\n1 / rank; dist.barrier()", "RankError")
    kernel.run("%%prun --now\nmodel(torch.ones(3))", "RankError")
    kernel.run("%%prun --now --timeout 0.2\ntime.sleep(600)", "KeyboardInterrupt")
    slow = kernel.start("%%prun --now\nprint('in'); time.sleep(600)")
    kernel.until(lambda: "in" in slow.stdout)
    kernel.interrupt()
    kernel.finish(slow, "KeyboardInterrupt")
    assert agree(jobs.look("done, model.module[0].weight.tolist()"))
    jobs.finish()


def test_a_look_at_a_job_with_no_boundary_says_where_it_is(jobs):
    kernel = jobs.kernel
    jobs.start("for _ in steps(): time.sleep(0.05)")
    look = kernel.start("%%prun --now\n1")
    kernel.until(lambda: "pause_point" in look.text)
    assert "line" in look.text
    kernel.interrupt()
    kernel.finish(look, "KeyboardInterrupt")
    queued = kernel.start("%%prun\n1")
    kernel.until(lambda: "--now" in queued.text)
    (kernel.folder / "over").touch()
    kernel.finish(queued)
    kernel.run("job.result()")


def test_a_paused_job_keeps_its_place_while_cells_run(jobs):
    kernel = jobs.kernel
    jobs.start(LOOP, "--timeout 100")
    kernel.run("%nbdist pause")
    before = kernel.ranks("model.eval(); done")
    assert "paused" in kernel.run("%nbdist status").stdout
    assert kernel.ranks("done if not model.training else -1") == before and agree(before)
    assert "map cannot run" in kernel.run("pool.map(abs, [1])", "SpecError").text
    kernel.run("%nbdist resume")
    assert jobs.look(f"done > {before[0]} and model.training") == [True] * 2
    kernel.run("%nbdist resume", "UsageError")
    kernel.run("job.pause()")
    assert kernel.ranks("done") == kernel.ranks("done")
    kernel.run("job.resume()")
    jobs.finish()
    kernel.run("%nbdist pause", "UsageError")


@pytest.mark.parametrize("paused", [False, True])
def test_a_stop_lands_on_a_boundary_and_needs_no_repair(jobs, paused):
    kernel = jobs.kernel
    for _ in range(4):
        jobs.start(LOOP)
        group = jobs.look("id(dist.group.WORLD)")
        kernel.run("job.pause()" * paused)
        kernel.run("%nbdist interrupt")
        assert kernel.eval("type(job.exception()).__name__") == "KeyboardInterrupt"
        found = kernel.ranks("step + 1, done, scheduler.last_epoch")
        assert agree(found) and agree(found[0])
        assert kernel.ranks("id(dist.group.WORLD)") == group


def test_a_second_stop_does_not_wait_for_the_boundary(jobs):
    cell = jobs.start(
        "nbdist.pause_point(); time.sleep(1); nbdist.pause_point(); print('under way'); time.sleep(600)"
    )
    jobs.kernel.run("job.interrupt()")
    jobs.kernel.until(lambda: "interrupt again to stop at once" in cell.text)
    jobs.kernel.run("job.interrupt()")
    assert jobs.kernel.eval("type(job.exception()).__name__") == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("cut", "differs"),
    [
        ("held['net'].module[0].bias.data += 1", "held['net']"),
        ("next(iter(held['opt'].state.values()))['exp_avg'] += 1", "held['opt']"),
        ("held['plan'].step()", "held['plan']"),
    ],
)
def test_what_a_cut_leaves_different_is_told_with_the_line_that_mends_it(kernel, cut, differs):
    kernel.run("""%%prun
held = {"net": DDP(network())}
held["opt"] = torch.optim.Adam(held["net"].parameters())
held["plan"] = torch.optim.lr_scheduler.StepLR(held["opt"], 100)
held["net"](torch.ones(2, 4)).sum().backward(); held["opt"].step()
""")
    told = kernel.run(f"%%prun\nif rank:\n    {cut}\n    1 / 0", "RankError").text
    line = told.partition("import nbdist; ")[2].splitlines()[0]
    assert f"the replicas of `{differs}` now differ" in told and "held['opt'], held['plan']" in line
    assert "held" not in kernel.run(f"%%prun\n{line}\n1 / 0", "RankError").text


def test_a_death_in_a_look_ends_the_job_too(jobs):
    jobs.start(LOOP)
    jobs.kernel.run("%%prun --now\nif rank: os._exit(1)", "RankDiedError")
    assert jobs.kernel.eval("type(job.exception()).__name__") == "RankDiedError"
    assert jobs.kernel.ranks("nbdist.all_reduce(1), rank or done > 0") == [(2, True), (2, 1)]
