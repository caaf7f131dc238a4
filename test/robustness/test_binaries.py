"""The built executables and modules must load on a host with GCC 13's runtime libraries and glibc 2.39."""

import re
import subprocess

import pytest
from jobs import BIN

MODULES = sorted(BIN.parent.glob("lib/*.so"))
BINARIES = [*sorted(BIN.glob("meshwright*")), *MODULES]
MAX_VERSIONS = {"GLIBC": (2, 39), "GCC": (13, 0, 0), "GOMP": (5, 1), "OMP": (5, 2), "ZLIB": (1, 3)}
SYSTEM_LIBRARIES = r"ld-linux-x86-64|lib(c|m|dl|pthread|rt|gcc_s|gomp|z|zstd|mpi|cudart|nvrtc|cublasLt|nccl|cudnn)"


def read_elf(path, *flags):
    return subprocess.run(["readelf", "--wide", *flags, path], check=True, capture_output=True, text=True).stdout


@pytest.fixture(params=BINARIES, ids=lambda path: path.name)
def binary(request):
    if "__asan_init" in read_elf(request.param, "--dyn-syms"):
        pytest.skip("a sanitizer build links libstdc++ dynamically")
    return request.param


def test_binary_needs_only_baseline_libraries_and_symbol_versions(binary):
    libraries = re.findall(r"Shared library: \[(.+?)\.so", read_elf(binary, "--dynamic"))
    assert "libc" in libraries
    assert [name for name in libraries if not re.fullmatch(SYSTEM_LIBRARIES, name)] == []
    versions = re.findall(r"Name: ([A-Z]+)_([\d.]+)", read_elf(binary, "--version-info"))
    assert versions
    for family, version in versions:
        assert tuple(map(int, version.split("."))) <= MAX_VERSIONS[family], f"{family}_{version}"


@pytest.mark.parametrize("binary", MODULES, ids=lambda path: path.name, indirect=True)
def test_module_exports_no_cpp_symbols(binary):
    symbols = [line.split() for line in read_elf(binary, "--dyn-syms").splitlines()[3:]]
    assert [fields[7] for fields in symbols if fields[6] != "UND" and fields[7].startswith("_Z")] == []


def test_cuda_module_links_every_library_except_driver():
    module = BIN.parent / "lib/libmeshwright-cuda.so"
    if not module.exists():
        pytest.skip("the CUDA back end is not built")
    report = subprocess.run(["ldd", "-r", module], check=True, capture_output=True, text=True).stdout
    undefined = re.findall(r"undefined symbol: (\w+)", report)
    assert "cuInit" in undefined
    assert [name for name in undefined if not re.match(r"cu[A-Z]", name)] == []
