"""JAX's arrays. tests/gpu has them on a GPU."""

import pytest

pytestmark = pytest.mark.integration

MAKE = """
import jax, jax.numpy as jnp
made = dict(dense=jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3).T, weak=jnp.full(2, 1.0), key=jax.random.key(7))
"""


def test_a_result_is_numpy_and_does_not_start_jax_in_the_notebook(kernel):
    kernel.run("import sys")
    kernel.run(f"%%prun --reduce first --out got\n{MAKE}made")
    assert kernel.eval("{name: (type(x).__module__, x.tolist()) for name, x in got.items()}") == {
        "dense": ("numpy", [[0, 3], [1, 4], [2, 5]]),
        "weak": ("numpy", [1, 1]),
        "key": ("numpy", [0, 7]),
    }
    assert kernel.eval("(str(got['dense'].dtype), 'jax' in sys.modules)") == ("bfloat16", False)


def test_the_notebooks_arrays_stay_jax_on_a_rank(kernel):
    kernel.run(f"{MAKE}sent = made")
    describe = "[(isinstance(x, jax.Array), str(x.dtype), x.aval.weak_type) for x in sent.values()], sent['dense'].tolist(), jax.random.normal(sent['key']).item()"
    assert kernel.ranks(describe) == [kernel.eval(f"({describe})")] * 2


def test_64_bits_are_never_cut_to_32(kernel):
    kernel.run(
        "import jax\njax.config.update('jax_enable_x64', True)\nwide = jax.numpy.array([2**40 + 1], 'int64')"
    )
    assert kernel.ranks("wide.tolist()") == [[2**40 + 1]] * 2
    kernel.run("%%prun\njax.config.update('jax_enable_x64', False)")
    kernel.run("wide = wide + 1")
    assert "jax_enable_x64" in kernel.run("%%prun\nwide", "TransferError").text
    kernel.run("%%prun\njax.config.update('jax_enable_x64', True)")
    assert kernel.ranks("wide.tolist()") == [[2**40 + 2]] * 2
