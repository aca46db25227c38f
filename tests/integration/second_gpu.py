"""Asks the real libraries which GPU they take in a world of one. CUDA is a stand-in with two."""

import os
import tempfile
from unittest import mock

import torch
from IPython.core.interactiveshell import InteractiveShell

from nbdist.devices.device import Device
from nbdist.engine import adapters
from nbdist.engine.solo.world import World
from nbdist.spmd import context
from nbdist.wire.launch import RankSpec

OWN = torch.device("cuda", 1)
gpus = tuple(Device(index, "GPU", 1 << 30, f"GPU-{index}") for index in range(2))
spec = RankSpec(1, 1, 2, 0, 1, gpus, "gloo", "pool", "")
InteractiveShell.instance()
adapters.install(spec)
context.bind(OWN, [gpu.uuid for gpu in gpus], print)
os.environ.update(LOCAL_RANK="1", RANK="0", WORLD_SIZE="1", TORCHELASTIC_RUN_ID="pool")

import accelerate  # noqa: E402
import ignite.distributed as idist  # noqa: E402
import lightning  # noqa: E402
import transformers  # noqa: E402

Arguments, pipeline = transformers.TrainingArguments, transformers.pipeline
model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
cuda = {
    "is_available": lambda: True,
    "device_count": lambda: 2,
    "current_device": lambda: 1,
    "get_device_capability": lambda *_: (7, 0),
    "mem_get_info": lambda device: (100 + device.index, 200),
    "set_device": (chosen := mock.Mock()),
}
with (
    context.alone(1, 2),
    World(spec).entered(),
    mock.patch.multiple(torch.cuda, **cuda),
    mock.patch("accelerate.state.check_cuda_p2p_ib_support"),
    mock.patch.object(torch.nn.Module, "to", autospec=True, side_effect=lambda m, _: m) as moved,
):
    accelerator = accelerate.Accelerator()
    assert (accelerator.device, accelerator.distributed_type) == (OWN, "NO")
    assert [key for key in accelerate.utils.get_max_memory() if key != "cpu"] == [1]

    arguments = Arguments(tempfile.gettempdir(), report_to=[])
    assert (arguments.device, arguments.n_gpu, arguments.world_size) == (OWN, 1, 1)
    pipeline("feature-extraction", model, tokenizer=mock.Mock())
    assert moved.call_args.args == (model, OWN)

    for make in (lightning.Trainer, lightning.Fabric):
        for devices in ("auto", 1, -1, [1]):
            for strategy in ("auto", "ddp"):
                made = make(accelerator="cuda", devices=devices, strategy=strategy)
                assert (made.strategy.root_device, made.world_size) == (OWN, 1), (devices, strategy)

    layer = torch.nn.Linear(1, 1)
    assert idist.auto_model(layer) is layer and moved.call_args.args == (layer, OWN)
    assert all(call.args == (OWN,) for call in chosen.call_args_list)
