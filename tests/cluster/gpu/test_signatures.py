"""The double takes only what the real CuPy takes, so calls that it accepts are valid there.

`make test` unpacks CuPy beside the environment. It imports without a driver, except for the
bindings to NVIDIA's libraries, whose signatures are then read from the compiled modules' text.
"""

import inspect
import json
import subprocess
import sys
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest

UNPACKED = Path(sys.prefix, "real-cupy")
NAMES = {
    "": "empty zeros ascontiguousarray concatenate stack where linalg.qr",
    "ndarray.": "view astype conj dot set get",
    "cuda.": "using_allocator Stream Event UnownedMemory MemoryPointer device.get_cublas_handle",
    "cuda.MemoryPool.": "set_limit malloc free_all_blocks",
    "cuda.Stream.": "synchronize record wait_event",
    "cuda.Event.": "record synchronize",
    "cuda.runtime.": "getDeviceCount getDeviceProperties memGetInfo hostRegister hostUnregister "
    "memcpyAsync memcpy2DAsync runtimeGetVersion driverGetVersion",
}
BINDINGS = {"cublas": "gemmEx ssyrk dsyrk csyrk zsyrk", "cusolver": "gesvdj"}

REAL = r"""
import inspect, json, operator, pathlib, re, sys
import cupy, cupyx

def from_text(text, name):
    inside = re.search(rf"\b{name}\(([^()\0]*)\)", text)[1]
    return [p.split("=")[0].split()[-1] for p in inside.split(",") if p.strip(" *")]

def parameters(function):
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return from_text(function.__doc__, function.__name__)

names, bindings = json.loads(sys.argv[1])
found = {name: parameters(operator.attrgetter(name)(cupy)) for name in names}
found["errstate"] = parameters(cupyx.errstate)
root = pathlib.Path(cupy.__file__).parents[1]
for library, routines in bindings.items():
    files = root.glob(f"cupy*/**/*{library}.*.so")
    text = "".join(file.read_bytes().decode("latin-1") for file in files)
    found |= {name: from_text(text, name) for name in routines.split()}
print(json.dumps(found))
"""


def test_the_double_has_the_real_signatures(request):
    if not UNPACKED.is_dir() and not find_spec("cupy"):
        pytest.skip("CuPy is neither installed nor unpacked")
    names = [prefix + name for prefix, group in NAMES.items() for name in group.split()]
    script = f"import sys; sys.path.append({str(UNPACKED)!r})\n{REAL}"
    command = [sys.executable, "-c", script, json.dumps([names, BINDINGS])]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    double = request.getfixturevalue("untried_double")
    for name, real in json.loads(done.stdout).items():
        ours = attrgetter(name)(double if name in names else double.libraries)
        mine = [p for p in inspect.signature(ours).parameters if p != "self"]
        real = [p for p in real if p != "self"]
        if name == "errstate":  # Keywords only.
            assert set(mine) <= set(real)
        else:
            assert mine == (real if name in BINDINGS["cublas"] else real[: len(mine)]), name
