import subprocess
import sys

FIRST_USE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from nbdist.cluster import loop

together = threading.Barrier(8)
def ask(_):
    together.wait()
    return loop.io_loop(), loop.output_loop()
with ThreadPoolExecutor(8) as threads:
    print(len(set(threads.map(ask, range(8)))))
"""


def test_threads_that_start_their_first_pools_together_share_the_loops():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True) == "1\n"
