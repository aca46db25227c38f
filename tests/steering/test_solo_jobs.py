"""A solo job's ranks are at unrelated steps, and each is held in its own world."""

TRIALS = """
model = DDP(network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
done, fate = 0, None
for step in steps():
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    done += 1
    time.sleep(0.05 * rank)
    if fate: fate()
"""
TOGETHER = "dist.all_reduce(x := torch.ones(1)); DDP(network())(torch.ones(2, 4)); x.item()"


def test_it_is_looked_at_repaired_paused_and_stopped(jobs):
    kernel = jobs.kernel
    jobs.start(TRIALS, "--solo")
    code = "model(torch.ones(2, 4)); done - step, dist.get_world_size(), nbdist.get_rank()"
    assert jobs.look(code) == [(1, 1, 0), (1, 1, 1)]
    assert "steps" not in kernel.run("%%prun --now\npass").text
    kernel.run("%%prun --now\nmodel(torch.ones(2, 5))", "RankError")
    kernel.run("job.pause()")
    assert kernel.ranks("done") == (before := kernel.ranks("done"))
    kernel.run("job.resume()")
    assert all(map(int.__lt__, before, jobs.look("done")))
    kernel.run("job.interrupt(); job.exception()")
    assert kernel.ranks("done - step") == [1, 1] and "differ" not in jobs.cell.text
    assert kernel.ranks(TOGETHER) == [2, 2]


def test_a_trial_goes_on_and_can_be_looked_at_after_the_other_has_failed_or_died(jobs):
    kernel = jobs.kernel
    for fate, error in (("1 / 0", "RankError"), ("os._exit(3)", "RankDiedError")):
        cell = jobs.start(TRIALS, "--solo")
        jobs.look(f"global fate\nfate = lambda: {fate}", "--ranks 1")
        kernel.until(lambda cell=cell: "Still working" in cell.text)
        assert jobs.look("done", "--ranks 0") < jobs.look("done", "--ranks 0")
        (kernel.folder / "over").touch()
        kernel.run("job.result()", error)
        assert kernel.ranks(TOGETHER) == [2, 2]
