"""What people expect of a notebook: auto mode, profiles, completion, help and configuration."""

import pstats
import re

import pytest

from tests.kernel import LIMIT


@pytest.fixture
def auto(kernel):
    kernel.run("%nbdist auto on")
    yield kernel
    kernel.run("%nbdist auto off")


def test_auto_runs_cells_on_the_pool_until_it_is_off(kernel):
    kernel.run("place = 'notebook'\n%nbdist auto on")
    kernel.run("place = f'rank {rank}'")
    kernel.run("%%time\ntimed = place")
    assert kernel.run("%%local\nplace").value == "'notebook'"
    kernel.run("%nbdist auto off")
    assert kernel.eval("place") == "notebook"
    assert kernel.ranks("place, timed") == [("rank 0",) * 2, ("rank 1",) * 2]


def test_a_local_assignment_is_the_latest_even_with_the_same_value(auto):
    auto.run("%%local\nsize = 1")
    auto.run("size += 1")
    auto.run("assert size == 2")
    auto.run("%%local\nsize = 1")
    auto.run("assert size == 1")


def test_auto_and_local_keep_line_numbers(auto):
    on_ranks = auto.run("\nfine = 1\n1 / 0", raises="RankError").traceback
    assert re.findall(r"line (\d+)", on_ranks) == ["3"]
    assert "-> 3 1 / 0" in auto.run("%%local\nfine = 1\n1 / 0", "ZeroDivisionError").traceback


def test_auto_leaves_a_front_ends_own_queries_in_the_notebook(auto):
    auto.run("1 +", raises="SyntaxError")
    auto.client.execute("asked = 1", silent=True)
    auto.client.execute("asked += 1", store_history=False)
    assert auto.run("%%local\nasked").value == "2"


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("%nbdist auto maybe", "takes on or off"),
        ("%%local --gpus 2\npass", "takes no flags"),
        ("%%prun --ranks 0 -s time\npass", "add --profile"),
        ("%%prun --profile -s cumtimr\npass", "Did you mean cumtime?"),
        ("%%prun --profile -l (\npass", "not a count"),
        ("%%prun --profile -D nowhere/out.prof\npass", "writable folder"),
    ],
)
def test_mistakes_say_what_to_do(kernel, cell, reason):
    assert reason in kernel.run(cell, raises="UsageError").stderr


def test_a_profile_is_merged_and_has_each_ranks_total(kernel):
    kernel.run("def chore(): pass\ndef straggle(): return sum(range(10**7))")
    body = "for _ in range(rank + 1): chore()\nif rank: straggle()\nrank"
    cell = kernel.run(f"%%prun --profile -s calls -l chore -D all.prof --out ranks\n{body}")
    assert re.findall(r"^(\d) +[\d.]+ s +[\d.]+ s", cell.stdout, re.MULTILINE) == ["0", "1"]
    assert re.search(r"^1 .*builtins.sum", cell.stdout, re.MULTILINE)
    assert re.search(r"^ +3 .*\(chore\)", cell.stdout, re.MULTILINE)
    assert "Ordered by: call count" in cell.stdout
    assert "(straggle)" not in cell.stdout
    saved = pstats.Stats(str(kernel.folder / "all.prof")).get_stats_profile().func_profiles
    assert (saved["chore"].ncalls, saved["straggle"].ncalls) == ("3", "1")
    assert kernel.eval("list(ranks)") == [0, 1]
    assert kernel.run("%%prun\npass").stdout == ""


def test_a_profile_shows_a_rank_that_waits(kernel):
    cell = kernel.run("%%prun --profile\nif rank: sum(range(10**7))\ndist.barrier()")
    assert re.search(r"^0 .*distributed_c10d", cell.stdout, re.MULTILINE)


def test_failed_and_background_cells_have_profiles_too(kernel):
    assert "function calls" in kernel.run("%%prun --profile\n1 / 0", raises="RankError").stdout
    kernel.run("%%prun --profile --background -q -T table.txt\nsorted([])")
    kernel.run("_.result()")
    assert "builtins.sorted" in (kernel.folder / "table.txt").read_text()


def reply_to(kernel, request):
    while True:
        reply = kernel.client.get_shell_msg(timeout=LIMIT)
        if reply["parent_header"]["msg_id"] == request:
            return reply["content"]


def completed(kernel, text):
    reply = reply_to(kernel, kernel.client.complete(text))
    return [text[: reply["cursor_start"]] + match for match in reply["matches"]]


@pytest.mark.parametrize(
    ("typed", "rest"),
    [
        ("%%prun --gp", "us"),
        ("%%prun --gpus 2 --prof", "ile"),
        ("%%prun --reduce mea", "n"),
        ("%%prun --push torch,here_o", "nly"),
        ("%nbdist doc", "tor"),
        ("%nbdist auto of", "f"),
        ("%nbdist start --back", "end"),
        ("%%prun\nprint(there_o", "nly"),
        ("%%prun\nworld_s", "ize"),
        ("%%prun\nhere_o", "nly"),
    ],
)
def test_tab_completes(kernel, typed, rest):
    kernel.run("here_only = 1")
    kernel.run("%%prun --ranks 1\nthere_only = 1")
    assert completed(kernel, typed) == [typed + rest]


def test_ranks_names_complete_only_where_they_can_be_used(auto):
    auto.run("there_only = 1")
    assert completed(auto, "there_o") == ["there_only"]
    assert completed(auto, "%%local\nthere_o") == []


def test_help_has_both_meanings(kernel):
    (page,) = reply_to(kernel, kernel.start("%%prun?").id)["payload"]
    assert "--gpus SPEC" in page["data"]["text/plain"]
    assert "python code profiler" in page["data"]["text/plain"]


def test_a_name_error_hints_at_fetch_for_the_ranks_names_only(kernel):
    kernel.run("%%prun\nfar_away = 1")
    assert "%nbdist fetch far_away" in kernel.run("far_away", raises="NameError").stderr
    assert kernel.run("nowhere", raises="NameError").stderr == ""


def test_loading_again_keeps_the_pool(kernel):
    kernel.run("%%prun\nkept = rank")
    kernel.run("%load_ext nbdist\n%reload_ext nbdist\n%reload_ext nbdist")
    assert kernel.ranks("kept") == [0, 1]
    assert kernel.run("kept", raises="NameError").stderr.count("%nbdist fetch") == 1


def test_the_client_reaches_the_ranks_even_a_replaced_one(kernel):
    kernel.run("import os\npids = lambda: pool.client[:].apply_sync(os.getpid)")
    before = kernel.eval("pids()")
    assert before == kernel.ranks("os.getpid()")
    kernel.run("%%prun --ranks 1\nos._exit(1)", raises="RankDiedError")
    assert before != kernel.eval("pids()") == kernel.ranks("os.getpid()")
    shown = kernel.run("pool.client.activate()\n%px shared = rank + 10; print('px', shared)").text
    assert "px 10" in shown
    assert "px 11" in shown
    assert kernel.ranks("shared") == [10, 11]


def test_from_loading_to_unloading(new_kernel):
    kernel = new_kernel()
    assert kernel.eval("{'torch', 'ipyparallel'} & set(__import__('sys').modules) or None") is None
    assert "no pool yet" in kernel.run("%nbdist auto on", raises="UsageError").stderr

    assert "Nbdist.timeout" in kernel.run("%config Nbdist").stdout
    kernel.run("%config Nbdist.cpus = 3\n%config Nbdist.show = [2]")
    assert re.findall(r"said \d", kernel.run("%%prun --out x\nprint('said', rank)").stdout) == [
        "said 2"
    ]
    assert re.findall(r"said \d", kernel.run("%%prun --show 0\nprint('said', rank)").stdout) == [
        "said 0"
    ]
    kernel.run("%config Nbdist.timeout = 0.1")
    kernel.run("%%prun\nwhile True: pass", raises="KeyboardInterrupt")

    kernel.run("import nbdist\npool = nbdist.current_pool()\n%nbdist auto on")
    kernel.run("%unload_ext nbdist")
    assert kernel.eval("pool.closed")
    assert "not found" in kernel.run("%%local\npass", raises="UsageError").stderr
    assert kernel.eval("get_ipython().find_cell_magic('prun').__module__").startswith("IPython")
