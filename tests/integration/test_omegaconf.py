"""OmegaConf keeps each value in an object of its own, behind computed attributes."""

import pytest


@pytest.mark.parametrize("place", ["conf.lr", "conf.opt.lr", "conf['opt']['lr']"])
def test_setting_a_value_back_arrives_and_leaves_the_ranks_others(kernel, place):
    kernel.run("from omegaconf import OmegaConf")
    kernel.run("conf = OmegaConf.create({'lr': 1, 'opt': {'lr': 1, 'wd': 1}})")
    kernel.run(f"%%prun --push conf\n{place} = conf.opt.wd = 2")
    kernel.run(f"{place} = 1")
    assert not kernel.run("%%prun\nconf;").text.strip()
    assert kernel.ranks(f"{place}, conf.opt.wd") == [(1, 2)] * 2


@pytest.mark.parametrize(
    "reset", ["OmegaConf.update(conf, 'opt.lr', 1)", "conf.merge_with({'opt': {'lr': 1}})"]
)
def test_setting_a_value_back_through_the_library_is_told(kernel, reset):
    kernel.run("from omegaconf import OmegaConf\nconf = OmegaConf.create({'opt': {'lr': 1}})")
    kernel.run("%%prun --push conf\nconf.opt.lr = 2")
    kernel.run(reset)
    said = kernel.run("%%prun\nprint(conf.opt.lr == 1)").text
    assert "True" in said or "--push conf" in said


def test_one_edit_after_another_arrives(kernel):
    kernel.run("from omegaconf import OmegaConf")
    kernel.run("edited = OmegaConf.create({'lr': 0, 'opt': {'betas': [0]}})")
    for n in range(1, 6):
        kernel.run(f"edited.lr = edited.opt.betas[0] = {n}; OmegaConf.update(edited, 'wd', {n})")
        check = f"assert edited.lr == edited.opt.betas[0] == edited.wd == {n}"
        assert not kernel.run(f"%%prun {'--push edited' * (n == 3)}\n{check}").text.strip()


def test_both_sides_go_on_editing_after_a_fetch(kernel):
    kernel.run("from omegaconf import OmegaConf\nshared = OmegaConf.create({'lr': 0, 'step': 0})")
    for n in (1, 2, 3):
        assert not kernel.run(f"%%prun\nshared.step = -{n}").text.strip()
        kernel.run("%nbdist fetch shared")
        assert not kernel.run(f"%%prun\nshared.step = {n}").text.strip()
        assert "%nbdist fetch shared" in kernel.run("print(shared.step)").stderr
        kernel.run(f"shared.lr = {n}")
        assert not kernel.run(f"%%prun\nassert shared.lr == shared.step == {n}").text.strip()
