"""Use many GPUs from Jupyter as easily as one.

Names load on first use, so importing nbdist imports nothing heavy. `__init__.pyi` lists them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def load_ipython_extension(shell: InteractiveShell) -> None:
    from nbdist.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from nbdist.notebook import extension

    extension.unload(shell)
