"""What other libraries keep on a GPU, and what they expect of a rank."""

import pytest

from nbdist.devices.discovery import discover
from tests.gpu.test_on_gpus import HAS_CONTEXT, start

pytestmark = pytest.mark.gpu

SPARSE = """
import cupy, cupyx.scipy.sparse
dense = cupy.array([[0, 1.0], [2, 3]])
sparse = [cupyx.scipy.sparse.csr_matrix(dense).asformat(f) for f in ("csr", "csc", "coo")]
sparse.append(cupyx.scipy.sparse.dia_matrix((cupy.array([[0, 1.0], [0, 3], [2, 0]]), [1, 0, -1]), (2, 2)))
"""
DESCRIBE = "[(type(m).__module__.split('.')[0], m.format, m.toarray().tolist()) for m in sparse]"


def matrices(package):
    return [(package, form, [[0, 1], [2, 3]]) for form in ("csr", "csc", "coo", "dia")]


def test_no_result_opens_a_context_in_the_notebook(new_kernel):
    pytest.importorskip("cupy")
    kernel = start(new_kernel, "--gpus 1")
    kernel.run(HAS_CONTEXT)
    kernel.run(f"%%prun --reduce first --out sparse\n{SPARSE}sparse")
    assert kernel.eval(DESCRIBE) == matrices("scipy")
    kernel.run("""%%prun --reduce first --out odd
x = torch.ones(2, device=device)
dict(quantized=torch.quantize_per_tensor(x, 0.5, 0, torch.qint8), csr=x[None].to_sparse_csr(),
     nested=torch.nested.nested_tensor([x, x[:1]]), storage=x.untyped_storage())""")
    assert kernel.eval("{x.device.type for x in odd.values()}") == {"cpu"}
    assert kernel.eval("odd['quantized'].dequantize().tolist()") == [1, 1]
    assert not kernel.eval("has_context()")


def test_jax_arrays(new_kernel):
    pytest.importorskip("jax")
    kernel = start(new_kernel, "--gpus 1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    kernel.run(f"{HAS_CONTEXT}import jax")
    assert kernel.ranks("x = jax.numpy.arange(3)\nx.device.platform") == ["gpu"]
    kernel.run("%%prun --reduce first --out got\nx")
    assert kernel.eval("(type(got).__module__, got.tolist())") == ("numpy", [0, 1, 2])
    assert not kernel.eval("has_context()")
    kernel.run("sent = jax.numpy.arange(2)")
    assert kernel.ranks("sent.device.platform, sent.tolist()") == [("gpu", [0, 1])]


def test_the_notebooks_cupy_objects(new_kernel):
    pytest.importorskip("cupy")
    kernel = start(new_kernel, "--gpus 1")
    kernel.run(f"{SPARSE}seed = 0")
    assert kernel.ranks(DESCRIBE) == [matrices("cupyx")]
    for maker in ("default_rng", "RandomState"):
        kernel.run(f"rng = cupy.random.{maker}(0)")
        line = f"cupy.random.{maker}(seed + rank)"
        assert line in kernel.run("%%prun\nrng.standard_normal()", "TransferError").text
        first = kernel.eval("rng.standard_normal(1).item()")
        assert kernel.ranks(f"{line}.standard_normal(1).item()") == [first]


def test_a_rank_has_numbers_in_cuda_visible_devices(new_kernel):
    kernel = start(new_kernel, "--gpus 1")
    kernel.run("gpu = pool.compute_devices[0]")
    code = "int(os.environ['CUDA_VISIBLE_DEVICES']), nbdist.get_device(gpu) == device"
    assert kernel.ranks(code) == [(discover().gpus[0].cuda_index, True)]


@pytest.mark.gpu(count=2)
def test_the_side_thread_opens_no_context_on_another_gpu(new_kernel):
    pytest.importorskip("cupy")
    kernel = start(new_kernel, "--gpus 2")
    kernel.run(f"{HAS_CONTEXT}%nbdist")
    kernel.run("%%prun\nimport cupy\nx = cupy.ones(1); time.sleep(3)  # The widget weighs it.")
    assert kernel.ranks("has_context()") == [True, False]
