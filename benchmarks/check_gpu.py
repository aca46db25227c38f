"""Runs the `gpu` tests, a short fault campaign and the benchmarks, and prints a report to paste.

python -m benchmarks.check_gpu [OPTIONS FOR PYTEST]
"""

import platform
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from nbdist.devices.discovery import discover

ROOT = Path(__file__).parents[1]
FAULTS, ROUNDS = 10, 9
_TAIL_LINES = 30


def output(*command):
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def machine(gpus):
    cards = ", ".join(f"{count} of {name}" for name, count in Counter(g.name for g in gpus).items())
    driver = output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None
    return (
        f"- nbdist {output('git', 'describe', '--always', '--dirty') or 'at an unknown commit'}\n"
        f"- {cards}; driver {next(iter(driver.split()), 'unknown')}\n"
        f"- Python {platform.python_version()}, torch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, NCCL {nccl}"
    )


def part(title, arguments, worth_pasting=lambda line: True):
    """Whether it passed, and its section of the report. It prints as it goes."""
    started, lines = time.monotonic(), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, "-um", *map(str, arguments)], cwd=ROOT, **pipes
    ) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    passed = child.returncode == 0
    kept = list(filter(worth_pasting, lines)) or lines
    body = "\n".join(kept if passed else kept[-_TAIL_LINES:]).strip()
    verdict = "passed" if passed else f"FAILED with code {child.returncode}"
    return passed, f"### {title}: {verdict}, in {time.monotonic() - started:.0f} s\n\n{body}"


def is_outcome(line):
    return line.startswith(("FAILED", "ERROR", "SKIPPED")) or (
        line[:1].isdigit() and " in " in line
    )


def main(options):
    inventory = discover()
    if not inventory.gpus:
        sys.exit(f"There is nothing to check, because {inventory.why_none}.")
    parts = [
        part("Tests", ["pytest", "-q", "-m", "gpu", *options], is_outcome),
        part("Faults", ["benchmarks.faults", FAULTS]),
        part("Steps", ["benchmarks.steps", ROUNDS]),
        part("Snapshots", ["benchmarks.snapshots", ROUNDS]),
        part("Start, pull and log", ["benchmarks.one_gpu"]),
    ]
    sections = [section for _, section in parts]
    print("\n## nbdist on GPUs", machine(inventory.gpus), *sections, sep="\n\n")
    sys.exit(not all(passed for passed, _ in parts))


if __name__ == "__main__":
    main(sys.argv[1:])
