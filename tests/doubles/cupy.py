"""The real CuPy, over host memory. With this folder on the path, `import cupy` gives it.

Its pool, streams, events, arrays and views are CuPy's own. `on_host` supplies what needs a card:
CUDA's runtime, cuBLAS, cuSOLVER and the compiled kernels. `make test` unpacks CuPy beside the
environment, where nothing else imports it.
"""

import sys
from importlib import import_module
from pathlib import Path

_this, _path = sys.modules.pop("cupy"), sys.path[:]
sys.path[:] = [str(Path(sys.prefix, "real-cupy")), *_path]
try:
    import_module("on_host.runtime").install()
    import_module("on_host.libraries").install()
    import_module("on_host.kernels").install()
finally:
    sys.path[:] = _path
