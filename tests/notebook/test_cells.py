"""`%%prun` and its flags, in a real kernel."""

import pytest

RANKS = 4


def test_ranks_have_the_injected_names_torchruns_variables_and_a_group(kernel):
    code = """
import os
total = torch.tensor(rank); dist.all_reduce(total)
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR".split()
rank, local_rank, world_size, device.type, total.item(), [os.environ[name] for name in names]"""
    expected = [(r, r, 4, "cpu", 6, [str(r), str(r), "4", "4", "127.0.0.1"]) for r in range(4)]
    assert kernel.ranks(code) == expected


def test_results_are_in_rank_order_whichever_rank_ends_first(kernel):
    kernel.run("def join(a, b): return f'({a}{b})'")
    last_first = """
if rank < 3: dist.recv(torch.ones(1), rank + 1)
if rank > 0: dist.send(torch.ones(1), rank - 1)
rank"""
    assert kernel.run(f"%%prun --reduce join{last_first}").value == "'(((01)2)3)'"


def test_ranks_out_and_reduce(kernel):
    kernel.run("%%prun --ranks 1,3 --out some\nrank * 10")
    assert kernel.eval("(type(some).__name__, dict(some.by_rank))") == ("PerRank", {1: 10, 3: 30})
    assert not kernel.run("%%prun --reduce mean --out mean\n{'r': rank}").of("execute_result")
    assert kernel.eval("mean") == {"r": 1.5}


def test_reductions_and_time_limits_as_people_type_them(kernel):
    assert kernel.run("%%prun --reduce SUM\nrank").value == "6"
    cell = kernel.run("%%prun --timeout 100ms\n__import__('time').sleep(60)", "KeyboardInterrupt")
    assert "time limit of 0.1 s" in cell.traceback


@pytest.mark.parametrize("above", ["# Train", "\n# One\n\n# Two", "ran = 1"])
@pytest.mark.parametrize("magic", ["%%prun --cpus 4", "%%local"])
def test_a_line_above_the_magic_is_told_to_move(kernel, above, magic):
    cell = kernel.run(f"{above}\n{magic}\nran = 1", "UsageError")
    assert "Move the comment or code that is above it below it" in cell.stderr
    assert not kernel.eval("'ran' in globals()")
    assert kernel.eval(f"'''\n{magic}'''") == f"\n{magic}"


def test_only_values_that_are_asked_for_are_moved(kernel):
    lock = "__import__('threading').Lock()"
    assert "lock object" in kernel.run(f"%%prun\n{lock}").text
    assert kernel.run(f"%%prun --reduce first\n{lock} if rank else 5").value == "5"
    assert "7" not in kernel.run("%%prun\n7;  # quiet").text


def test_a_failed_reduction_keeps_the_values(kernel):
    cell = kernel.run("%%prun --reduce sum --out kept\n{rank: 1}", "NbdistError")
    assert "keys or length differ" in cell.traceback
    assert kernel.eval("list(kept)") == [{r: 1} for r in range(4)]


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus=4",
        "--cpus {n}",
        "--cpus $n",
        "--gpus 0, 1, 2, 3",
        "--cpus 4  # {why}",
        "--ranks {ids}",
        "\N{EM DASH}cpus\N{NO-BREAK SPACE}4 \N{EN DASH}ranks=0\N{EN DASH}3",
        "--timeout 5m",
    ],
)
def test_ways_to_write_flags(kernel, flags):
    if "gpus" in flags and kernel.eval("torch.cuda.device_count()"):
        pytest.skip("on a GPU machine, --gpus does not mean these CPU ranks")
    kernel.run("n, ids = 4, [0, 1, 2, 3]")
    assert kernel.ranks("rank", flags) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%%prun --gpu 4", "Did you mean --gpus?"),
        ("%nbdist restore warm", "Did you mean rollback?"),
        ("%%prun -gpus 4", "Did you mean --gpus?"),
        ("%%prun --gpus 0", "`--gpus 0,`"),
        ("%%prun --gpus four", "four"),
        ("%%prun --gpus 2 --cpus 2", "not allowed with"),
        ("%%prun --cpus 129 --restart", "at most 128"),
        ("%%prun --cpus 2", "--restart to replace it and lose its variables, or --ranks"),
        ("%%prun --cpus 2 --restart --ranks 3", "no rank 3"),
        ("%%prun --ranks 4", "ranks 0-3"),
        ("%%prun --reduce men", "Did you mean mean?"),
        ("%%prun --reduce avg", "Did you mean mean?"),
        ("%%prun --timeout 5 min", "as in 5m"),
        ("%%prun --timeout 1:30", "1h30m"),
        ("%%prun \N{EM DASH}gpu 4", "Did you mean --gpus?"),
        ("%%prun --out 1x", "not the name of a variable"),
        ("%%prun --out a b", "unexpected 'b'"),
        ("%%prun --timeout -1", "positive"),
        ("%%prun --push poool", "Did you mean pool?"),
        ("%%prun --scatter pool --ranks 0", "cannot be used with --ranks"),
        ("%%prun --cpus {absent}", "'absent' is not defined"),
        ("%nbdist stauts", "Did you mean status?"),
        ("%nbdist restart now", "cannot take"),
        ("%nbdist start --env A", "NAME=VALUE"),
    ],
)
def test_mistakes_get_one_line_before_anything_runs(kernel, line, message):
    kernel.run("%%prun\nstate = 'kept'")
    cell = kernel.run(f"{line}\nstate = 'ran'" if line.startswith("%%") else line, "UsageError")
    assert message in cell.stderr and cell.stderr.strip().count("\n") == 0
    assert kernel.ranks("state") == ["kept"] * 4


def test_a_failure_shows_the_users_lines_once(kernel):
    kernel.run("def divide(n):\n    return 1 / n")
    lines = kernel.run("%%prun\n\ndivide(0)", "RankError").traceback.splitlines()
    assert lines[0] == "RankError: ranks 0-3 raised ZeroDivisionError: division by zero"
    assert lines[1].endswith(", line 3") and lines[2].strip() == "divide(0)"
    assert sum("return 1 / n" in line for line in lines) == 1
    assert not any("nbdist" in line or "IPython" in line for line in lines)


def test_a_syntax_error_shows_its_line(kernel):
    traceback = kernel.run("%%prun\nx = 1\n1 +", "RankError").traceback
    assert "SyntaxError" in traceback and "line 3" in traceback


def test_output_streams_while_the_cell_runs(kernel):
    cell = kernel.start("%%prun --ranks 2\nprint('live')\ninput()")
    kernel.until(lambda: "[2] live" in cell.stdout)
    kernel.answer("")
    kernel.finish(cell)


def test_await_and_event_loops_of_ones_own(kernel):
    code = (
        "import asyncio\nown = asyncio.run(asyncio.sleep(0, 1))\nown, await asyncio.sleep(0, rank)"
    )
    assert kernel.ranks(code) == [(1, r) for r in range(4)]


def test_ranks_follow_the_notebooks_folder_path_and_environment(kernel):
    (kernel.folder / "elsewhere").mkdir()
    (kernel.folder / "elsewhere" / "late.py").write_text("value = 3")
    kernel.run(
        "import os, sys\nsys.path.append(os.path.abspath('elsewhere'))\n%env LATE=1\n%env RANK=9"
    )
    code = "import late\nlate.value, os.environ['LATE'], os.environ['RANK'], os.getcwd()"
    assert kernel.ranks(code, "--ranks 1") == [(3, "1", "1", str(kernel.folder))]


def test_a_background_cell_returns_a_job_and_binds_out(kernel):
    kernel.run("%%prun --background --out later --reduce sum\nrank")
    assert kernel.eval("(isinstance(_, nbdist.Job), _.result(), later)") == (True, 6, 6)


def test_the_profiler_keeps_its_flags_and_its_line_magic(kernel):
    assert "Stats" in kernel.run("%%prun -r -q\nhere = 1").value
    assert "Stats" in kernel.run("%prun -r -q here = 2").value
    assert kernel.eval("here") == 2
