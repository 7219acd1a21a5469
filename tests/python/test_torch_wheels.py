"""PyTorch's wheels for other systems export what the extension looks up. Needs LLVM's tools."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

EXTENSION = Path(__file__).parents[2] / "python/extension"
SHIM = (EXTENSION / "torch_shim.c").read_text()
#: `l` is the loader of the names that no release may lack.
REQUIRED = set(re.findall(r'find(?:_code)?\(l, [^"\n]*"(\w+)"\)', SHIM))
[NEW_DELETER] = re.findall(r'&shim.delete_box, "(\w+)"', SHIM)

pytestmark = pytest.mark.download
each_release = pytest.mark.parametrize("release", ["2.10.0", "2.13.0"])


def output_of(*command):
    return subprocess.check_output(command, text=True)


def names_for(target):
    text = output_of("clang", f"--target={target}", "-E", "-dM", EXTENSION / "torch_names.h")
    return dict(re.findall(r'#define (\w+) "(.*)"', text))


def fetch_library(release, platform, name, folder):
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    wanted = ["--python-version=3.11", f"--platform={platform}", f"torch=={release}"]
    output_of(*download, "--dest", folder, *wanted)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.extract(f"torch/lib/{Path(name).name}", folder)


def check_exports(exports, release, names):
    assert "torch_parallel_for" in REQUIRED  # or the pattern no longer fits the source
    assert {*REQUIRED, names["NEGATE_SYMBOL"]} - exports == set()
    assert (NEW_DELETER in exports) == (release != "2.10.0")


@each_release
def test_macos(release, tmp_path):
    names = names_for("arm64-apple-macos")
    library = fetch_library(release, "macosx_14_0_arm64", names["CPU_LIBRARY"], tmp_path)
    install_name = output_of("llvm-objdump", "--macho", "--dylib-id", library).split()[-1]
    assert install_name == names["CPU_LIBRARY"]
    symbols = output_of("llvm-nm", "--extern-only", library)
    check_exports(set(re.findall(r" T _(\S+)", symbols)), release, names)
    assert f" U _{names['DELETE_SYMBOL']}\n" in symbols


@each_release
def test_windows(release, tmp_path):
    names = names_for("x86_64-pc-windows-msvc")
    library = fetch_library(release, "win_amd64", names["CPU_LIBRARY"], tmp_path)
    exports = output_of("llvm-readobj", "--coff-exports", library)
    check_exports(set(re.findall(r"Name: (\S+)", exports)), release, names)
    # Windows resolves this name to ucrtbase.dll.
    imports = output_of("llvm-readobj", "--coff-imports", library)
    heap = imports.partition("api-ms-win-crt-heap")[2].partition("}")[0]
    assert f"Symbol: {names['DELETE_SYMBOL']} " in heap
