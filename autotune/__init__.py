"""Fast Triton kernels for language models, and a search that tunes and checks them on your GPU."""

import lazy_loader

from autotune.version import __version__ as __version__

# __init__.pyi lists the public names. Each is imported on first use, because the command line must start without
# torch, and serving without Optuna.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
