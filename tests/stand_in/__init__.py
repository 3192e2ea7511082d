"""Builds the stand-in for CUDA, NCCL and NVML, and gives the variables under which a process uses it."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
IDLE_GPU = "Stand-in 0 0"
# What torch calls of the driver and cuBLAS. Those that cuda.cpp lacks only have to succeed.
_CALLS = re.compile(r" (cu[A-Z]\w+|cublas\w+)")


def nvml_variables(folder):
    """For a machine that `folder` describes; see nvml.c. This part needs no CUDA build of torch."""
    return {"LD_LIBRARY_PATH": str(_built(_build_nvml)), "STAND_IN_DIR": str(folder)}


def variables(folder, gpus=4):
    folder.mkdir(exist_ok=True)
    (folder / "gpus").write_text(f"{IDLE_GPU}\n" * gpus)
    built = _built(_build_cuda_and_nccl)
    return nvml_variables(folder) | {
        "LD_LIBRARY_PATH": f"{built}:{_built(_build_nvml)}",
        "LD_PRELOAD": f"{built}/libstand_in.so {built}/libcuda.so.1",
        "DISABLE_ADDMM_CUDA_LT": "1",
    }


def _built(build):
    """Once for each environment, torch and state of the sources."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.*")))
    version = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    folder = SOURCES.parent.parent / "build" / f"stand-in-{version}" / build.__name__.removeprefix("_build_")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            build(folder)
            (folder / "done").touch()
    return folder


def _compile(compiler, output, *arguments):
    command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{output.name}", "-o", output, *arguments]
    subprocess.run(command, check=True)


def _calls(which, *libraries):
    return set(_CALLS.findall(subprocess.check_output(["nm", "-D", which, *libraries], text=True)))


def _build_nvml(folder):
    _compile("cc", folder / "libnvidia-ml.so.1", SOURCES / "nvml.c")


def _build_cuda_and_nccl(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    packages = torch.parent
    # NVIDIA's wheels lack the folder crt/, which Triton's has.
    headers = [*packages.glob("nvidia/*/include"), packages / "triton/backends/nvidia/include"]
    # nccl.h includes those of the small floats without using them, and they need headers that no wheel has.
    skipped = [f"-D__CUDA_{kind}_H__" for kind in ("FP16", "BF16", "FP8")]
    device = [SOURCES / "cuda.cpp", SOURCES / "nccl.cpp", *skipped, *(f"-I{path}" for path in headers)]
    _compile("c++", folder / "libstand_in.so", "-std=c++20", "-O1", "-pthread", *device)

    libraries = [torch / "lib/libcaffe2_nvrtc.so", torch / "lib/libtorch_cuda.so"]
    missing = _calls("--undefined-only", *libraries) - _calls("--defined-only", folder / "libstand_in.so")
    stubs = "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(missing))
    (folder / "stubs.c").write_text(stubs)
    _compile("cc", folder / "libcuda.so.1", folder / "stubs.c", "-Wl,--no-as-needed", folder / "libstand_in.so")

    abi = subprocess.check_output([sys.executable, "-c", "import torch; print(int(torch._C._GLIBCXX_USE_CXX11_ABI))"])
    # Without NDEBUG, torch's classes have other fields than they have in its libraries.
    flags = ["-std=c++20", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={int(abi)}", f"-I{torch}/include", f"-L{torch}/lib"]
    _compile("c++", folder / "libstand_in_arithmetic.so", *flags, SOURCES / "arithmetic.cpp", "-ltorch_cpu", "-lc10")
