"""The note on an unused InfiniBand network."""

import os

import pytest

from nbdist.host import networks


@pytest.mark.parametrize(
    ("kind", "flags", "used", "unused"),
    [
        ("32", "0x1003", "eth0", ("lo",)),
        ("32", "0x1002", "eth0", ()),
        ("1", "0x1003", "eth0", ()),
        ("32", "0x1003", "eth0,l", ()),
        ("32", "0x1003", "=lo", ()),
        ("32", "0x1003", "^docker", ()),
    ],
)
def test_only_a_working_interface_that_nobody_chose_counts(tmp_path, kind, flags, used, unused):
    (tmp_path / "lo").mkdir()
    (tmp_path / "lo/type").write_text(f"{kind}\n")
    (tmp_path / "lo/flags").write_text(f"{flags}\n")
    assert networks.unused_infiniband(used, tmp_path) == unused


def test_it_must_be_on_all_of_several_hosts():
    assert networks.advice([["ib0", "ib1"], ["ib1"]]).endswith("--interface ib1")
    assert not networks.advice([["ib0"], []]) and not networks.advice([["ib0"]])


@pytest.mark.multihost
def test_the_start_names_it(ssh, network, open_notebook):
    site = network.folder / "infiniband"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "from nbdist.host import networks\nnetworks.unused_infiniband = lambda _: ('ib0',)"
    )
    path = os.pathsep.join([str(site), __file__.rpartition("/tests/")[0]])
    cell = open_notebook().run(f"%nbdist start --hosts a,b --cpus 1 --env PYTHONPATH={path}")
    assert "--interface ib0" in cell.text
