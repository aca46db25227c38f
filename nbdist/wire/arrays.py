"""Tensors and arrays travel as their own raw bytes, and land on the receiver's device."""

from __future__ import annotations

import importlib
import pickle
import sys
from pickle import PickleBuffer, PicklingError
from typing import Any

from nbdist.values import kinds
from nbdist.wire import ring
from nbdist.wire.parcel import MAPPED_BYTES

Reduction = tuple[Any, ...]
FOR_DEVICE = "_nbdist_for_device"  # Marks a host tensor that should land as a CUDA one does.
_SPARSE = "cupyx.scipy.sparse"
_CUPY_GENERATORS = {
    "default_rng": ("cupy.random._generator_api", "Generator"),  # Its public name loads cuRAND.
    "RandomState": ("cupy.random", "RandomState"),
}

# Where values that were on a GPU land. A GPU rank sets its own; elsewhere they come to the host.
_gpu: int | None = None
_on_rank = False


def land_on_rank() -> None:
    global _on_rank
    _on_rank = True


def land_on_gpu(index: int) -> None:
    global _gpu
    _gpu = index


def out_of_band(data: Any) -> PickleBuffer:
    """By way of NumPy: before 3.13, collecting a memoryview along with its PickleBuffer crashes."""
    import numpy

    return PickleBuffer(numpy.frombuffer(data, "u1"))  # type: ignore[arg-type, unused-ignore]


class ArrayReducer:
    """Reduces the arrays of one pickle. Tensors over the same bytes stay tied."""

    def __init__(self) -> None:
        self._flats: dict[tuple[Any, ...], _Flat] = {}

    def __call__(self, value: Any) -> Reduction | None:
        if kinds.is_tensor(value):
            return self._tensor(value)
        if kinds.is_ndarray(value):
            return _reduce_ndarray(value)
        if kinds.is_cupy_array(value):
            return _land_array, (value.get(order="A"),)
        if kinds.is_a(value, "torch", "UntypedStorage") and value.device.type == "cuda":
            return value.cpu().__reduce__()  # type: ignore[no-any-return]
        if kinds.is_a(value, "jax", "Array"):
            return _reduce_jax(value)
        if "cupy" in sys.modules:
            return _reduce_cupy_object(value)
        return None

    def _tensor(self, tensor: Any) -> Reduction | None:
        import torch

        if FOR_DEVICE in vars(tensor):
            return _land_tensor, (tensor.detach(),)
        kind = type(tensor)
        if kinds.is_dtensor(tensor):
            raise PicklingError(
                "a DTensor holds only this rank's shard. %nbdist fetch NAME brings a tensor or a "
                "model whole, and so does .full_tensor() on every rank"
            )
        wraps_others = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps_others or torch.nn.parameter.is_lazy(tensor):
            return None
        with torch._C.DisableTorchFunctionSubclass():
            data = tensor.detach()
            if data.is_meta or data.is_quantized or data.is_nested:
                return None
            if data.layout is torch.strided:
                contents: Reduction = self._dense(data.resolve_conj().resolve_neg())
            else:
                contents = data.__reduce_ex__(5)
            arguments = (*contents, kind, tensor.requires_grad)
        return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes

    def _dense(self, data: Any) -> Reduction:
        order = sorted(range(data.ndim), key=lambda axis: -data.stride(axis))
        if data.is_contiguous() or not data.permute(order).is_contiguous():
            order = list(range(data.ndim))
        key = (data.device, data.data_ptr(), data.dtype, data.shape, data.stride())
        packed = data.permute(order)
        flat = self._flats.setdefault(key, _Flat(packed)) if data.numel() else _Flat(packed)
        return _unflatten, (flat, tuple(packed.shape), [order.index(a) for a in range(data.ndim)])


class _Flat:
    """A tensor's elements in row order. Pickle's memo makes tied tensors share one."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __reduce__(self) -> Reduction:
        import torch

        tensor = self.tensor
        raw: Any = bytearray()
        if tensor.numel() and tensor.is_cpu and tensor.is_contiguous():
            raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        elif tensor.numel():
            size = tensor.numel() * tensor.element_size()
            raw = ring.borrow(size) if size >= MAPPED_BYTES else bytearray(size)
            torch.frombuffer(raw, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        return _rebuild_flat, (out_of_band(raw), tensor.dtype, tensor.is_cuda)


def _rebuild_flat(buffer: Any, dtype: Any, was_on_gpu: bool) -> Any:
    import torch

    size = memoryview(buffer).nbytes
    flat = (
        torch.frombuffer(buffer, dtype=dtype) if size else torch.empty(0, dtype=dtype, device="cpu")
    )
    if was_on_gpu and _gpu is not None:
        return flat.cuda(_gpu)
    # A copy has ordinary storage, which can be resized.
    return flat.clone() if size < MAPPED_BYTES else flat


def _unflatten(flat: Any, shape: tuple[int, ...], order: list[int]) -> Any:
    return flat.view(shape).permute(order).detach()


def _rebuild_tensor(build: Any, arguments: Reduction, kind: type, requires_grad: bool) -> Any:
    import torch

    data = build(*arguments)
    if kind is torch.Tensor:
        return data.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_ndarray(array: Any) -> Reduction | None:
    import numpy

    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject:
        return None
    if not array.nbytes:
        return numpy.empty, (array.shape, array.dtype)
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    # Pickle would mark a read-only buffer as such at the other end.
    flat = numpy.require(array, requirements=[order, "W", "E"]).reshape(-1, order=order)
    return _rebuild_ndarray, (out_of_band(flat.view("u1")), array.dtype, array.shape, order)


def _rebuild_ndarray(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, buffer, order=order)


def _land_tensor(tensor: Any) -> Any:
    return tensor if _gpu is None else tensor.cuda(_gpu)


def _land_array(array: Any) -> Any:
    if _gpu is None:
        return array
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(_gpu):
        return cupy.asarray(array)


def _reduce_cupy_object(value: Any) -> Reduction | None:
    if any(kinds.is_a(value, _SPARSE, name) for name in ("spmatrix", "sparray")):
        return _land_sparse, (value.get(),)
    for maker, kind in _CUPY_GENERATORS.items():
        if kinds.is_a(value, *kind):
            raise PicklingError(
                "its state is tied to one GPU. Make one on each rank, with a seed of its own: "
                f"cupy.random.{maker}(seed + rank)"
            )
    return None


def _land_sparse(matrix: Any) -> Any:
    if _gpu is None:
        return matrix
    with importlib.import_module("cupy").cuda.Device(_gpu):
        return getattr(importlib.import_module(_SPARSE), type(matrix).__name__)(matrix)


def _reduce_jax(array: Any) -> Reduction:
    """JAX's own pickle starts JAX wherever it is loaded, which takes most of every GPU."""
    import numpy

    jax = importlib.import_module("jax")
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    host = numpy.asarray(jax.random.key_data(array) if is_key else array)
    # NumPy has no word for a key or a weak type, so for a rank these also go in JAX's own way.
    return _land_jax, (host, pickle.dumps(array) if is_key or array.weak_type else None)


def _land_jax(host: Any, pickled: bytes | None) -> Any:
    if not _on_rank:
        return host
    jax = importlib.import_module("jax")
    if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
        raise pickle.UnpicklingError(
            f"JAX would cut this {host.dtype} array to 32 bits. Run this on the ranks first: "
            "jax.config.update('jax_enable_x64', True)"
        )
    own = (d for d in jax.local_devices() if d.platform != "cpu" and d.local_hardware_id == _gpu)
    with jax.default_device(next(own, None)):
        return jax.device_put(host) if pickled is None else pickle.loads(pickled)
