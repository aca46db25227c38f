"""Whether a restart can be warm: new ranks from the keepers that are running."""

from __future__ import annotations

import asyncio
import os
import re

from nbdist.cluster.cluster import Cluster
from nbdist.errors import NbdistError
from nbdist.names.surroundings import Setting
from nbdist.wire import messages as m
from nbdist.wire.launch import is_launcher_variable

_ANSWER_SECONDS = 10
# Python, the loader, torch and the libraries under it read these as they start.
_READ_AT_START = re.compile(
    r"(PATH|HOME|TMPDIR|TE?MP|TZ|LANG)$|PYTHON|"
    r"_?(LD|DYLD|LC|MALLOC|GLIBC|OMP|GOMP|KMP|MKL|NPY|NUMPY)_|"
    r"OPENBLAS|(PY)?TORCH|ATEN|C10|(ONE)?DNN|CU(DA|BLAS|DNN)|NVIDIA|NCCL|GLOO|TRITON|TQDM|NBDIST"
)
# Libraries set these themselves when they are imported.
_SET_BY_IMPORTS = {
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "CUDA_MODULE_LOADING"),
    *("TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK"),
}


def why_setting_differs(first: Setting, now: Setting, *, local: bool) -> str:
    """Local ranks are told the other changes with their first call."""
    keys = (key for key in {*first.env, *now.env} if first.env.get(key) != now.env.get(key))
    for name in sorted(set(map(os.fsdecode, keys)) - _SET_BY_IMPORTS):
        is_kernels = is_launcher_variable(name) or name.startswith("JPY_")
        if not is_kernels and (not local or _READ_AT_START.match(name)):
            return f"the variable {name} has changed"
    return "the working folder has changed" if not local and first.cwd != now.cwd else ""


async def why_cold(cluster: Cluster, first: Setting, now: Setting) -> str:
    """Empty if it can be warm. `first` is what the keepers started with."""
    if cluster.broken:
        return "the pool had ended"
    if why := why_setting_differs(first, now, local=cluster.is_local):
        return why
    # An entry of the path is relative to the notebook's folder, which the keeper does not follow.
    path = tuple(os.path.join(now.cwd or "", entry) for entry in now.path)
    request = m.FindChange(path if cluster.is_local else None)
    asked = [cluster.ask_keeper(host, request) for host in range(len(cluster.hosts))]
    try:
        files = await asyncio.wait_for(asyncio.gather(*asked), _ANSWER_SECONDS)
    except (NbdistError, asyncio.TimeoutError):
        return "a host does not answer"
    return next((f"{file} has changed" for file in files if file), "")
