"""Joins C files that were written to be compiled apart."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "src"

INCLUDE = re.compile(r'^#include "(?!normkit\.h)(.+)".*\n', re.M)
GUARD = re.compile(r"^#ifndef (NORMKIT_\w+_H)\n#define \1\n(.*)#endif\n\Z", re.M | re.S)
NOT_CODE = r'//.*|"(?:\\.|[^"\\\n])*"|#include <.*'

# What a file names at its top level. clang-format puts just those declarations in the first column.
DECLARATIONS = [
    r"^(?:static|INLINE|EVERYWHERE)\b[^(=;{\[]*?(\w+)\s*[(\[=;]",
    r"^(?:struct|union|enum) (\w+) \{",
    r"^typedef [^{\n]*?(\w+)(?:;|\((?:const|struct|void))",
    r"^\} (\w+);",
    r"\bDO\((\w+),",  # a list of loops
]


def expand(path: Path, seen: set[Path]) -> str:
    """The file with our headers in place of their #include, but for those in `seen`."""

    def include(match: re.Match[str]) -> str:
        beside = path.parent / match[1]
        return expand(beside if beside.exists() else SOURCES / match[1], seen)

    if path in seen:
        return ""
    seen.add(path)
    text = GUARD.sub(r"\2", path.read_text())
    return f"\n// ======== {path.relative_to(ROOT)} ========\n\n{INCLUDE.sub(include, text)}"


def headers_of(paths: Iterable[Path]) -> list[Path]:
    paths = list(paths)
    seen: set[Path] = set()
    for path in paths:
        expand(path, seen)
    return sorted(seen - set(paths))


def code_of(text: str) -> str:
    return re.sub(NOT_CODE, "", text)


def declared_names(text: str) -> set[str]:
    code = code_of(text)
    names = {name for pattern in DECLARATIONS for name in re.findall(pattern, code, re.M)}
    for constants in re.findall(r"^enum[ \w]*\{(.*?)\};", code, re.M | re.S):
        names.update(re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\(.*?\)", "", constants)))
    return {name for name in names if not name.startswith("normkit_")}  # which files share


def undefine_macros(text: str) -> str:
    names = sorted(set(re.findall(r"^#define (\w+)", text, re.M)))
    return "".join(f"#undef {name}\n" for name in names)


def rename(text: str, names: set[str], suffix: str) -> str:
    """Leaves alone a member, a tag that the text does not define, and a part of a pasted name."""
    tags = set(re.findall(r"^(?:struct|union|enum) (\w+) \{", text, re.M))

    def replace(match: re.Match[str]) -> str:
        before, name = match.groups()
        is_ours = name in tags if before in ("struct ", "enum ") else not before
        if name not in names or not is_ours:
            return match[0]
        return f"{match[0]}_{suffix.upper() if name.isupper() else suffix}"

    return re.sub(
        rf"{NOT_CODE}|(\.|->|\bstruct |\benum |LOOPS_NAME\(|\bOP\()?\b(\w+)", replace, text
    )


def separate(files: dict[str, str], taken: set[str]) -> dict[str, str]:
    """Each file's text, with its name after any of its own names that is taken or used twice."""
    names = {stem: declared_names(text) for stem, text in files.items()}
    uses = Counter(name for own in names.values() for name in own)
    clashes = taken | {name for name, count in uses.items() if count > 1}
    return {
        stem: rename(text, names[stem] & clashes, stem) + undefine_macros(text)
        for stem, text in files.items()
    }
