"""Our declarations against NVIDIA's real headers and libraries, and the errors for bad ones."""

import ctypes
import re
import subprocess
import sys

import pytest

from jobs import environment
from nvidia_files import ROOT, find


@pytest.mark.each_release
def test_declarations_agree_with_the_real_headers():
    headers = [
        find("include/cuda.h", "nvidia-cuda-runtime"),
        find("include/crt/host_defines.h", "nvidia-cuda-crt").parent,
        find("include/nv/target", "nvidia-cuda-cccl").parent,
        find("include/nvrtc.h", "nvidia-cuda-nvrtc"),
        find("include/nccl.h", "nvidia-nccl-cu13"),
    ]
    includes = [f"-isystem{header.parent}" for header in headers]
    source = ROOT / "tests/gpu/declarations.cc"
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/xla_ffi", *includes, source]
    subprocess.run(command, check=True, timeout=120)


@pytest.mark.each_release
@pytest.mark.parametrize(
    ("header", "library", "package"),
    [
        ("gpu/runtime/nccl.h", "lib/libnccl.so.2", "nvidia-nccl-cu13"),
        ("gpu/runtime/nvrtc.h", "lib/libnvrtc.so.1?", "nvidia-cuda-nvrtc"),
    ],
)
def test_every_symbol_resolves_in_the_real_library(header, library, package):
    symbols = re.findall(r"^  X\((\w+),", (ROOT / "xla_ffi" / header).read_text(), re.MULTILINE)
    assert len(symbols) > 5
    loaded = ctypes.CDLL(str(find(library, package)))
    assert [symbol for symbol in symbols if not hasattr(loaded, symbol)] == []


START = """
import ctypes, os, sys
from jaxcoll import _native
for name in sys.argv[2:]:
    library = ctypes.CDLL(os.path.join(os.environ["DOUBLES"], name))
if sys.argv[1]:
    name, value = sys.argv[1].split("=")
    library.DoublesSet(name.encode(), ctypes.c_long(int(value)))
monitor = _native.Monitor.alone("host", 60.0)
_native.start_nccl(0, ["host"], [(0, 0)], [0], "", 60.0, True, monitor)
"""
DRIVER, NCCL, NVRTC = "libcuda.so.1", "libnccl.so.2", "libnvrtc.so.13"


def start_error(doubles, setting, *libraries):
    command = [sys.executable, "-c", START, setting, *map(str, libraries)]
    ran = subprocess.run(command, env=environment(doubles), capture_output=True, timeout=60)
    return ran.stderr.decode().splitlines()[-1]


def is_on_the_system(name):
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({name!r})"]
    return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("missing", "package"),
    [(NCCL, "nvidia-nccl-cu13"), (NVRTC, "nvidia-cuda-nvrtc"), (DRIVER, "nvidia-driver")],
)
def test_a_missing_library_names_its_package(doubles, missing, package):
    if is_on_the_system(missing) or (missing == NVRTC and is_on_the_system("libnvrtc.so.12")):
        pytest.skip(f"{missing} is installed")
    # The real NCCL, because its double would bring the driver's with it.
    present = {NCCL: [DRIVER], NVRTC: [NCCL]}.get(missing) or [find(f"lib/{NCCL}", "nvidia-nccl")]
    assert re.search(f"jaxcoll: .*{missing}.*{package}", start_error(doubles, "", *present))


@pytest.mark.each_release
def test_the_engine_accepts_the_real_nccl(doubles):
    nccl = find(f"lib/{NCCL}", "nvidia-nccl-cu13")
    # NCCL is checked first, so this is the next thing that can be wrong.
    assert "libcuda.so.1 is too old" in start_error(doubles, "driver version=11080", nccl, DRIVER)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("driver version=11080", "libcuda.so.1 is too old.*CUDA 11.*nvidia-driver"),
        ("nvrtc version=11", "libnvrtc.so.13 is too old.*nvidia-cuda-nvrtc-cu12"),
        ("nvrtc version=12", r"libnvrtc.so.13 is too old.*version 12\.0, and 12\.6 or later"),
        ("nccl version=22605", r"libnccl.so.2 is too old.*version 2\.26, and version 2\.27"),
        ("nccl version=2804", r"libnccl.so.2 is too old.*version 2\.8,.*nvidia-nccl-cu12"),
    ],
)
def test_an_old_library_names_its_package(doubles, setting, expected):
    assert re.search(f"jaxcoll: {expected}", start_error(doubles, setting, NCCL, NVRTC))
