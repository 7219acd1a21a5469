"""Runs the C and Python that the docs show. `make test-docs` gives it a process of its own."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import normkit.torch

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FRAGMENT = """#include "scene.h"
{functions}
int main(void) {{
    set_scene();
    {{ {statements} }}
    fputs(normkit_last_error(), stderr);
}}
"""


def blocks_of(language):
    return [
        pytest.param(page, match[1], id=f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}")
        for page, text in ((page, page.read_text()) for page in PAGES)
        for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
    ]


def as_program(block):
    if "int main(" in block:
        return block
    functions, end, statements = block.rpartition("\n}\n")
    return FRAGMENT.format(functions=functions + end, statements=statements)


@pytest.mark.parametrize(("page", "block"), blocks_of("c"))
def test_c(page, block, tmp_path):
    source, program = tmp_path / "block.c", tmp_path / "block"
    source.write_text(as_program(block))
    common = [source, "-o", program, f"-I{ROOT}/include", f"-I{HERE}"]
    warnings = ["-std=c11", "-Wall", "-Werror", "-Wno-unused-variable"]
    if "cuda" in block:  # only compiled, since it needs a GPU
        if not shutil.which("nvcc"):
            pytest.skip("no nvcc")
        flags = ["-c", "-include", "cuda_runtime_api.h", "-Xcompiler", ",".join(warnings)]
        subprocess.run(["nvcc", *common, *flags], check=True)
        return
    folder = os.environ["LIBRARY_FOLDER"]
    flags = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lnormkit"]
    flags += ["-fopenmp", "-include", "omp.h"] if "#pragma omp" in block else []
    subprocess.run(["cc", *common, *warnings, *flags], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert result.stdout.splitlines() == re.findall(r"printf\(.*// (.*)", block)


@pytest.fixture(scope="module")
def scene():
    """What the fragments of Python take for granted."""
    width = 64
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield {
        "torch": torch,
        "normkit": normkit,
        "model": torch.nn.Sequential(torch.nn.BatchNorm1d(width)),
        "width": width,
        **dict.fromkeys(["x", "stream"], torch.ones(2, width, width)),
        **dict.fromkeys(["scale", "shift"], torch.ones(2, width)),
        **dict.fromkeys(["weight", "bias"], torch.ones(width)),
    }
    dist.destroy_process_group()


@pytest.mark.parametrize(("page", "block"), blocks_of("python"))
def test_python(page, block, scene, capsys):
    is_whole = block.lstrip().startswith("import ")
    try:
        exec(compile(block, page, "exec"), {} if is_whole else dict(scene))
    finally:
        normkit.torch.disable()
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*# (.*)", block)
