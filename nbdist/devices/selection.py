"""Which devices and ranks a spec means, and where each rank goes. All pure functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbdist.devices.device import Device, cpu_devices
from nbdist.devices.discovery import Inventory
from nbdist.devices.id_lists import as_integer, read_ids, write_ids
from nbdist.errors import NbdistError, SpecError

GpuSpec = int | str | Sequence[int]

MAX_RANKS = 128
_CPU_RANKS_FOR_ALL = 2  # The fewest on which distributed code means something.
_GPU_FORMS = "a count (4), ids (0,2 or 2-3 or 3,) or all"
_RANK_FORMS = "one rank (0), several (0,2 or 1-3) or all"


@dataclass(frozen=True)
class Selection:
    """One device a rank, and a line to show if they are not what was asked for."""

    devices: tuple[Device, ...]
    notice: str = ""


def select(gpus: GpuSpec, inventory: Inventory, *, require_gpu: bool) -> Selection:
    """The devices that `--gpus` means: 4 is a count, "0,2", "2-3" and [3] are ids.

    Without a visible GPU, as many CPU ranks stand in, unless `require_gpu`.
    """
    visible = inventory.gpus
    ids = _gpu_ids(gpus, count_for_all=len(visible) or _CPU_RANKS_FOR_ALL)
    if not visible:
        return _cpus_instead(len(ids), inventory.why_none or "no GPU is visible", require_gpu)
    if max(ids) < len(visible):
        return Selection(tuple(visible[index] for index in ids))

    shown = "only GPU 0 is" if len(visible) == 1 else f"only GPUs 0-{len(visible) - 1} are"
    if as_integer(gpus) is None:
        raise SpecError(f"There is no GPU {max(ids)}: {shown} visible.")
    shared = ",".join(str(index % len(visible)) for index in ids)
    raise SpecError(
        f"{len(ids)} GPUs were asked for, but {shown} visible. "
        f"Use --gpus {len(visible)}, or share with --gpus {shared}."
    )


def named_ids(gpus: GpuSpec) -> tuple[int, ...] | None:
    """The ids that `--gpus` means on any host that has them, or None for all of its GPUs."""
    return None if _is_all(gpus) else tuple(_gpu_ids(gpus, count_for_all=0))


def select_cpus(n: int | str) -> Selection:
    """The devices that `--cpus` means."""
    count = as_integer(n)
    if count is None or count < 1:
        raise SpecError(f"--cpus takes a count of 1 or more, such as 2, not {n!r}.")
    return Selection(cpu_devices(len(_at_most_max_ranks(range(count)))))


def parse_ranks(spec: str | int | Iterable[int], world_size: int) -> tuple[int, ...]:
    """The ranks that "0", "0,2", "1-3", "all", 2 or [0, 2] name, sorted and unique."""
    if _is_all(spec):
        return tuple(range(world_size))
    valid = f"the pool has {name_ranks(range(world_size))}"
    single = as_integer(spec)
    ranks = set()
    for rank in read_ids(spec, "rank", _RANK_FORMS) if single is None else [single]:
        if not 0 <= rank < world_size:
            raise SpecError(f"There is no rank {rank}: {valid}.")
        ranks.add(rank)
    if not ranks:
        raise SpecError(f"No rank was named: {valid}.")
    return tuple(sorted(ranks))


def format_ranks(ranks: Iterable[int]) -> str:
    """Ranks as `parse_ranks` reads them: "0-2,5"."""
    return write_ids(ranks)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in a sentence: "rank 1", "ranks 0-2,5"."""
    unique = set(ranks)
    if not unique:
        return "no ranks"
    return f"{'rank' if len(unique) == 1 else 'ranks'} {format_ranks(unique)}"


def default_backend(devices: Sequence[Device]) -> str:
    """The backend for one host's ranks. NCCL refuses a shared GPU, and cannot join MIG ones."""
    whole = all(device.is_gpu and not device.is_mig for device in devices)
    distinct = len({device.uuid for device in devices}) == len(devices)
    return "nccl" if whole and distinct else "gloo"


def seen_by_rank(devices: Sequence[Device], local_rank: int) -> list[Device]:
    """The GPUs that a rank sees, in CUDA's order.

    The other ranks' GPUs stay visible, because pasted code says `cuda:{local_rank}`. A MIG
    instance stands alone, because CUDA shows a process only one of them.
    """
    own = devices[local_rank]
    if own.is_mig:
        return [own]
    return list({gpu.uuid: gpu for gpu in devices if gpu.is_gpu and not gpu.is_mig}.values())


def placement(devices: Sequence[Device], local_rank: int) -> tuple[str, int] | None:
    """A rank's CUDA_VISIBLE_DEVICES and its own index in that list, or None for a CPU rank.

    The list has numbers where it can, because DeepSpeed and vLLM crash on a UUID there.
    """
    own, seen = devices[local_rank], seen_by_rank(devices, local_rank)
    if not own.is_gpu:
        return None
    names = (gpu.uuid if gpu.cuda_index is None else gpu.cuda_index for gpu in seen)
    return ",".join(map(str, names)), [gpu.uuid for gpu in seen].index(own.uuid)


def check_placement(own: Device, uuid: str | None) -> None:
    """`uuid` is of the GPU that CUDA really gave the rank, where torch tells it."""
    if own.cuda_index is not None and uuid not in (None, own.uuid):
        raise NbdistError(
            f"CUDA gave this rank {uuid} in place of {own.uuid}, so it numbers the GPUs "
            "differently from nvidia-smi. Start with --env CUDA_DEVICE_ORDER=FASTEST_FIRST, "
            "under which nbdist names them by UUID"
        )


def _gpu_ids(gpus: GpuSpec, count_for_all: int) -> list[int]:
    count = count_for_all if _is_all(gpus) else as_integer(gpus)
    if count == 0:
        first = "--gpus 0," if isinstance(gpus, str) else "gpus=[0]"
        raise SpecError(f"A bare number counts GPUs, so 0 means none. For GPU 0, write `{first}`.")
    ids = _at_most_max_ranks(read_ids(gpus, "GPU", _GPU_FORMS) if count is None else range(count))
    if not ids:
        raise SpecError(f"{gpus!r} does not name GPUs. Use {_GPU_FORMS}.")
    return ids


def _cpus_instead(count: int, why: str, require_gpu: bool) -> Selection:
    if require_gpu:
        raise SpecError(
            f"NBDIST_REQUIRE_GPU is set, but {why}. Unset it or use --cpus {count} for CPU ranks."
        )
    ranks = "1 CPU rank" if count == 1 else f"{count} CPU ranks"
    return Selection(cpu_devices(count), f"Using {ranks}, because {why}.")


def _at_most_max_ranks(ids: Iterable[int]) -> list[int]:
    taken = list(itertools.islice(ids, MAX_RANKS + 1))
    if len(taken) > MAX_RANKS:
        raise SpecError(f"A host runs at most {MAX_RANKS} ranks, each a process. Ask for fewer.")
    return taken


def _is_all(spec: object) -> bool:
    return isinstance(spec, str) and spec.strip() == "all"
