"""What is sent for a look does not reach the job, and `fetch` and `who` are looks."""

TRAIN = """
model = DDP(network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in steps():
    optimizer.param_groups[0]["lr"] = lr
    optimizer.zero_grad()
    (model(torch.randn(8, 4)).square().mean() * cfg["gain"] * holder[0]["gain"]).backward()
    optimizer.step()
"""
WEIGHTS = "[p.tolist() for p in model.parameters()]"


def test_the_job_ends_as_an_undisturbed_one_and_the_next_cell_sees_the_notebooks(kernel, jobs):
    settings = "lr, cfg = 0.01, {'gain': 1}"
    kernel.run(settings)
    kernel.run("%%prun\nholder = [cfg]")
    jobs.start(TRAIN)
    kernel.run("lr, fresh = 0.5, [cfg]\ntorch.set_default_dtype(torch.float64)")
    assert "default dtype applies when" in kernel.run("%%prun --now\npass").text
    kernel.run("torch.set_default_dtype(torch.float32)\ncfg['gain'] = 9")
    for _ in range(2):
        assert jobs.look("lr, cfg['gain'], fresh[0] is cfg") == [(0.5, 1, True)] * 2
        assert "--push cfg" in kernel.run("%%prun --now\nholder").text
    assert "`lr`" not in kernel.run("%%prun --now\nlr, step").text
    jobs.finish()
    assert kernel.ranks("fresh") == [[{"gain": 9}]] * 2
    (count, weights, *seen), _ = kernel.ranks(f"step + 1, {WEIGHTS}, lr, holder")
    assert seen == [0.5, [{"gain": 9}]]
    kernel.run(settings)
    again = TRAIN.replace("steps()", f"range({count})")
    assert kernel.ranks(f"holder = [cfg]\n{again}{WEIGHTS}")[0] == weights


def test_push_reaches_the_job_and_what_the_job_assigns_stays_its_own(kernel, jobs):
    kernel.run("lr, cfg = 0.01, {'gain': 1}\nholder = [cfg]")
    jobs.start(f"warmup = 1\n{TRAIN}    used = lr, cfg['gain']")
    kernel.run("lr, cfg['gain'], warmup = 0.02, 2, 5")
    assert "--push warmup" in kernel.run("%%prun --now\nassert warmup == 1").text
    first = jobs.look("step", "--push lr,cfg")[0]
    while jobs.look("step")[0] == first:
        pass
    jobs.finish()
    assert kernel.ranks("used, warmup") == [((0.02, 2), 5)] * 2


def test_fetch_and_who_look_into_a_running_function(kernel, jobs):
    kernel.run("lr, cfg = 0.01, {'gain': 1}\nholder = [cfg]")
    body = TRAIN.replace("model", "inner").replace("\n", "\n    ")
    jobs.start(f"def main():{body}\nmain()")
    assert "DistributedDataParallel(Sequential)" in kernel.run("%nbdist who").stdout
    assert "between two of its steps" in kernel.run("%nbdist fetch inner").text
    assert kernel.eval("type(inner).__name__") == "Sequential"
    jobs.finish()
    assert kernel.ranks("inner[0].weight.tolist()")[0] == kernel.eval("inner[0].weight.tolist()")


def test_a_model_fetched_from_a_job_is_behind_when_the_job_ends(kernel, jobs):
    kernel.run("lr, cfg = 0.01, {'gain': 1}\nholder = [cfg]")
    jobs.start(TRAIN)
    kernel.run(f"%nbdist fetch model\nfetched = {WEIGHTS}")
    jobs.finish()
    assert "%nbdist fetch model" in kernel.run("model").stderr
    assert not kernel.run("%%prun\nmodel.module;").stderr
    assert kernel.ranks(WEIGHTS)[0] != kernel.eval("fetched")
