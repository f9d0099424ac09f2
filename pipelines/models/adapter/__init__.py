"""All that touches PyTorch and transformers."""

from importlib.util import find_spec

from tilerank.errors import MissingPackageError

if not find_spec("torch"):
    raise MissingPackageError(
        'Models need PyTorch, which is not installed. In the clone, run pip install ".[models]".'
    )
