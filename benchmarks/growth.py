"""How nbdist's time and memory grow with ranks, payload, tasks, output, names and cells."""

from statistics import median

from benchmarks.measure import kernel, print_table, seconds, timed

SETUP = "from benchmarks import workloads as w\nimport nbdist\npool = nbdist.current_pool()"


def memory(notebook):
    """MiB of the kernel and the whole pool, with shared pages counted once."""
    processes = [notebook.process, *notebook.process.children(recursive=True)]
    return f"{sum(process.memory_full_info().pss for process in processes) >> 20:,} MiB"


def call(notebook, work, check, repeats=5):
    return seconds(median(notebook.eval(f"timed(lambda: {work}, lambda r: {check}, {repeats})")))


def cell(notebook, code, repeats, check=bool):
    return seconds(median(timed(lambda: notebook.run(code), check, repeats)))


def with_ranks():
    rows = []
    for ranks in (2, 8, 16):
        with kernel() as notebook:
            (start,) = timed(lambda: notebook.run(f"%nbdist start --cpus {ranks}"), bool, 1, 0)  # noqa: B023
            notebook.run(SETUP)
            idle = memory(notebook)
            notebook.run("data = w.payload(256)")
            empty = call(notebook, "pool.run(w.nothing)", f"len(r) == {ranks}", 100)
            send = call(notebook, "pool.run(w.nothing, data)", f"len(r) == {ranks}")
            read = call(notebook, "pool.run(w.read, data)", f"r == [2] * {ranks}")
            rows.append([ranks, seconds(start), idle, empty, send, read])
    print_table(["ranks", "start", "memory", "empty call", "send 256 MiB", "send and read"], rows)


def with_work():
    with kernel() as notebook:
        notebook.run(f"%nbdist start --cpus 2\n{SETUP}")

        def send(scale):
            notebook.run(f"data = w.payload({256 * scale})")
            time = call(notebook, "pool.run(w.read, data)", "r == [2, 2]", 3)
            notebook.run("del data")
            return time

        def tasks(scale):
            count = 2000 * scale
            return call(
                notebook, f"sum(pool.map(w.tiny, range({count})))", f"r == sum(range({count + 1}))"
            )

        def output(scale):
            last = f"line {50_000 * scale - 1} 1"
            code = f"%%prun\nfor i in range({50_000 * scale}): print('line', i, rank)"
            return cell(notebook, code, 3, lambda done: last in done.text)

        def names(scale):
            notebook.run(f"globals().update({{f'name{{i}}': [i] for i in range({1000 * scale})}})")
            return cell(notebook, "%%prun\nname7", 50)

        def cells(scale):
            for _ in range(900 * (scale > 1)):
                notebook.run("%%prun\nname7")
            return cell(notebook, "%%prun\nname7", 50)

        rows = []
        for name, work in {
            "a cell among 1,000 and 10,000 names": names,
            "the first cells, and the 1,000th": cells,
            "send 256 and 2,560 MiB": send,
            "map 2,000 and 20,000 tasks": tasks,
            "print 50,000 and 500,000 lines a rank": output,
        }.items():
            rows.append([name, work(1), memory(notebook), work(10), memory(notebook)])
    print_table(["work", "smaller", "memory after", "larger", "memory after"], rows)


if __name__ == "__main__":
    with_ranks()
    with_work()
