"""Named pools on SSH hosts and Slurm nodes."""

import pytest

from tests.multihost import checks
from tests.multihost.machines import wait_until
from tests.multihost.test_slurm import jobs

pytestmark = pytest.mark.multihost


@pytest.mark.parametrize(
    ("site", "flags"), [("ssh", "--hosts a,b --interface eth0"), ("slurm", "--slurm --nodes 2")]
)
def test_it_outlives_its_kernel(request, open_notebook, network, site, flags):
    request.getfixturevalue(site)
    start = f"%nbdist start {flags} --cpus 1 --name far"
    first = open_notebook()
    first.run(start)
    first.run("%%prun --background --out big\nkept = rank\ntorch.full([1 << 20], rank)")
    first.run("_.result()")
    first.kill()
    second = open_notebook()
    assert "Attached" in second.run(start).stdout
    assert second.eval("[int(x.sum()) for x in big]") == [0, 1 << 20]
    assert second.ranks(f"{checks.SUM}, kept") == [(1, 0), (1, 1)]
    assert site == "ssh" or len(jobs(network)) == 1
    second.run("%nbdist stop")
    assert site == "ssh" or not jobs(network)
    wait_until(lambda: not network.leftovers())
