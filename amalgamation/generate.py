"""Writes the CPU library as a header and a few C files that need no options.

Usage: python3 amalgamation/generate.py FOLDER
"""

import re
import sys
from pathlib import Path
from textwrap import indent

from sources import (
    ROOT,
    SOURCES,
    code_of,
    declared_names,
    expand,
    headers_of,
    rename,
    separate,
    undefine_macros,
)

HEADER = (ROOT / "include/normkit.h").read_text()
LOOPS = SOURCES / "cpu/loops"

# When each type has each of the loops' files, as in cmake/library.cmake.
JOBS = {
    "measure": "HAS_TYPE",
    "normalize": "HAS_TYPE",
    "usual_rows": "HAS_TYPE",
    "copy": "HAS_TYPE",
    "project": "HAS_TYPE && WITH_BACKWARD",
    "differentiate": "HAS_TYPE && WITH_BACKWARD",
    "quantize": "HAS_TYPE && WITH_8_BIT && !SIMD_F64",
    "lines": "HAS_TYPE && (STORES_F32 || SIMD_F64)",
    "epilogue": "HAS_TYPE && WITH_FUSIONS && (STORES_F32 || SIMD_F64)",
    "elements": "(STORES_F32 || SIMD_F64)",
}
AVX2 = "avx2,fma,f16c"
AVX512 = f"{AVX2},avx512f,avx512bw,avx512dq,avx512vl"


def own_file(name: str) -> str:
    return (ROOT / "amalgamation" / name).read_text()


def banner(contents: str) -> str:
    licence = indent((ROOT / "LICENSE").read_text(), "// ", lambda _: True).replace(" \n", "\n")
    return f"// normkit: {contents}.\n// Made by `make vendor`, so do not edit it.\n//\n{licence}\n"


def join(paths: list[Path]) -> tuple[str, str]:
    """All the headers that the files need, and then the files."""
    seen: set[Path] = set()
    headers = "".join(expand(path, seen) for path in headers_of(paths))
    files = {f"{path.parent.name}_{path.stem}": expand(path, seen) for path in paths}
    return headers, "".join(separate(files, declared_names(headers)).values())


def core() -> str:
    paths = [SOURCES / "api.c", SOURCES / "cuda/absent.c"]
    headers, files = join(paths + sorted([*SOURCES.glob("call/*.c"), *SOURCES.glob("cpu/*.c")]))
    # Of a static function, the compiler drops what a build leaves out.
    for name in set(re.findall(r"^\w[^(=\n]*\b(normkit_\w+)\(", files, re.M)):
        headers = re.sub(rf"^(\w[^(\n]*\b{name}\()", r"INTERNAL \1", headers, flags=re.M)
    return "\n".join([own_file("options.h"), own_file("core.h"), headers + files])


def platform() -> str:
    return own_file("options.h") + "".join(join(sorted(SOURCES.glob("platform/*.c"))))


def loops() -> str:
    """Has three parts, which each instruction set's file includes in turn."""
    seen: set[Path] = set()
    prelude = own_file("options.h") + expand(SOURCES / "platform/build.h", seen)
    jobs = [LOOPS / f"{job}.c" for job in JOBS]
    untyped = [path for path in headers_of(jobs) if SOURCES / "cpu" not in path.parents]
    untyped += [SOURCES / "platform/vector_fma.h", LOOPS / "loops.h"]
    shared = "".join(expand(path, seen) for path in untyped)

    # These headers depend on the type, but not on the file that includes them.
    typed = expand(LOOPS / "activation.h", seen) + expand(LOOPS / "bytes.h", seen)
    choice = "".join(
        f"#ifdef SIMD_{isa.upper()}\n{expand(SOURCES / f'cpu/simd/{isa}.h', seen)}#endif\n"
        for isa in ("portable", "avx2", "avx512", "neon")
    )
    typed = typed.replace("#include SIMD_HEADER\n", choice)
    texts = separate({job.stem: expand(job, set(seen)) for job in jobs}, declared_names(typed))
    body = typed + "".join(f"\n#if {JOBS[job]}\n{text}#endif\n" for job, text in texts.items())
    body = rename(body, declared_names(body) & set(re.findall(r"\w+", code_of(shared))), "loop")

    names = sorted(declared_names(body))
    system = sorted(set(re.findall(r"^#include <(?!\w*intrin|arm_neon).*>", shared + body, re.M)))
    return "\n".join(
        [
            f"#if !defined(LOOPS_PART)\n{prelude}",
            *system,
            f'#include "normkit.h"\n\n{own_file("targets.h")}',
            "#define OWN(name, variant) PASTE(name, variant)",
            "#define PASTE(name, variant) name##_##variant",
            f"#elif LOOPS_PART == 1 // what all types share\n{shared}",
            "#else // one type's loops, each name with the variant after it",
            *(f"#define {name} OWN({name}, VARIANT)" for name in names),
            body + undefine_macros(typed),
            *(f"#undef {name}" for name in names),
            "#endif\n",
        ]
    )


def variant(isa: str, dtype: str) -> str:
    macros = {
        "VARIANT": f"{isa}_{dtype}",
        "STORAGE": f"NORMKIT_{dtype.upper()}",
        "SIMD_F64": int(dtype == "f64"),
        "STORES_F32": int(dtype == "f32"),
        "HAS_TYPE": 1 if dtype == "f32" else f"WITH_{dtype.upper()}",
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return f'\n{definitions}#include "normkit_loops.c"\n{undefine_macros(definitions)}'


def with_target(features: str, text: str, condition: str = "1") -> str:
    begin, end = f'BEGIN_TARGET("{features}")\n', "END_TARGET\n"
    if condition != "1":
        begin, end = (f"#if {condition}\n{line}#endif\n" for line in (begin, end))
    return f"\n{begin}{text}{end}"


def variants(isa: str, dtypes: str = "f32 f16 bf16 f64") -> str:
    text = f"#define SIMD_{isa.upper()}\n" + ("" if isa == "portable" else "#define SIMD_FMA\n")
    text += '#define LOOPS_PART 1\n#include "normkit_loops.c"\n#undef LOOPS_PART\n'
    return text + "#define LOOPS_PART 2\n" + "".join(variant(isa, t) for t in dtypes.split())


def instruction_set(condition: str, text: str) -> str:
    return f'#include "normkit_loops.c"\n\n#if {condition}\n{text}#endif\n'


def main(folder: Path) -> None:
    avx512 = with_target(AVX512, variants("avx512", "f32 f16 bf16")) + with_target(
        f"{AVX512},avx512bf16,avx512vbmi", "#define SIMD_BF16\n" + variant("avx512bf16", "bf16")
    )
    portable = with_target("simd128", variants("portable"), "defined(__wasm__)")
    avx2 = with_target(AVX2, variants("avx2"))
    files = {
        "": ("the calls, their checks and the CPU's steps", core()),
        "_platform": ("what differs between systems", platform()),
        "_loops": ("the text of the loops. On its own, it compiles to nothing", loops()),
        "_portable": ("the loops for any CPU", instruction_set("1", portable)),
        "_avx2": ("the loops for AVX2", instruction_set("WITH_AVX2", avx2)),
        "_avx512": ("the loops for AVX-512", instruction_set("WITH_AVX512", avx512)),
        "_neon": ("the loops for NEON", instruction_set("WITH_NEON", variants("neon"))),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "normkit.h").write_text(banner("the header") + HEADER)
    for suffix, (contents, text) in files.items():
        (folder / f"normkit{suffix}.c").write_text(banner(contents) + text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
