#!/usr/bin/env python3
"""Compares the public surface with the snapshots beside this file.

    tests/surface/check.py [--update]

Each line of a snapshot is a promise to users. Add lines freely; changing or removing one breaks their programs.
"""

import argparse
import ast
import difflib
import html
import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")

AUTO_TRAITS = "Send|Sync|Unpin|UnwindSafe|RefUnwindSafe"
JSON_COMMANDS = [
    "bench all_reduce --ranks 1 --sizes 8 -n 1",
    "doctor --ranks 2",
    "plan all_reduce --ranks 4",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--update", action="store_true", help="rewrite the snapshots")
    arguments = parser.parse_args()

    differences: list[str] = []
    surfaces = {"rust.txt": rust, "python.txt": python, "c.txt": c, "command-line.txt": command_line}
    for name, surface in surfaces.items():
        path, lines = HERE / name, [f"{line}\n" for line in surface()]
        if arguments.update:
            path.write_text("".join(lines))
        differences += difflib.unified_diff(path.read_text().splitlines(keepends=True), lines, name, "now", n=1)
    if differences:
        print(
            *differences, "\nThe public surface has changed. If that is meant: tests/surface/check.py --update", sep=""
        )
    return bool(differences)


def rust() -> Iterator[str]:
    """Reads rustdoc's pages. Unlike its JSON, they need no nightly, and hold the items that other crates define."""
    # CI's lints have built them there already.
    target = TARGET / "lints"
    run("cargo", "doc", "--locked", "--no-deps", "--all-features", "--target-dir", str(target))
    pages = target / "doc" / "allhands"
    features = tomllib.loads((ROOT / "Cargo.toml").read_text())["features"]
    yield from (f"feature {feature}" for feature in sorted(features) if not feature.startswith("_"))

    for index in sorted(pages.rglob("index.html")):
        for export in re.findall(r'<dt id="reexport.*?>(.*?)</dt>', index.read_text()):
            yield f"{'::'.join(index.parent.relative_to(pages.parent).parts)}: {plain(export)}"
    for link, name in sorted(re.findall(r'<li><a href="([^"#]+)">(.*?)</a>', (pages / "all.html").read_text())):
        yield f"allhands::{name}"
        # These are the `half` crate's.
        if name not in ("bf16", "f16"):
            yield from (f"    {line}" for line in rust_item((pages / link).read_text()))

    # The traits that say what is a buffer are sealed, so no page lists their implementations.
    yield "buffers"
    source = (ROOT / "src/buffer.rs").read_text() + (ROOT / "src/cuda/slices.rs").read_text()
    for line in re.findall(r"^(impl.* (?:Readable|Writable) for .*) \{|^(\w+!\(.*\));", source, re.MULTILINE):
        yield f"    {''.join(line)}"


def rust_item(page: str) -> Iterator[str]:
    declaration, rest = page.split('<pre class="rust item-decl">')[1].split("</pre>", 1)
    # Long declarations are folded under a caption.
    declaration = re.sub(r"<summary.*?</summary>|<span class=.item-spacer.></span>", "\n", declaration)
    is_function = "fn " in plain(declaration) and "trait " not in plain(declaration)
    yield from filter(None, map(plain, [declaration] if is_function else re.split(r"\n(?! {5}| {4}\))", declaration)))

    for section in rest.split('<h2 id="')[1:]:
        title = section.partition('"')[0]
        impls = [plain(header) for header in re.findall(r'<h3 class="code-header">(.*?)</h3>', section, re.DOTALL)]
        if title == "implementations":
            owner = ""
            members = []
            for level, header in re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', section, re.DOTALL):
                if level == "3":
                    owner = plain(header)
                else:
                    members.append(f"{owner}: {plain(header)}")
            yield from sorted(members)
        elif title == "synthetic-implementations":
            yield from sorted(line for line in impls if re.search(rf" ({AUTO_TRAITS}) for ", line))
        elif title == "trait-implementations":
            yield from sorted(line for line in impls if not re.search(r" (Drop|StructuralPartialEq) for ", line))
            yield from sorted(map(plain, re.findall(r'<h4 class="code-header">(type .*?)</h4>', section, re.DOTALL)))


def plain(markup: str) -> str:
    """Code on one line, with the errors of `std::io` told from ours, and without the values that rustdoc adds."""
    markup = re.sub(r'(<a [^>]*title="\w+ (?:std|core)::io::[^>]*>)', r"\1io::", markup)
    text = html.unescape(re.sub(r"<.*?>", "", re.sub(r"</?div.*?>", " ", markup))).replace("ⓘ", "")
    return " ".join(re.sub(r" = _;.*", ";", text).split()).replace("( ", "(").replace(", )", ")")


def python() -> Iterator[str]:
    """Reads the source, which needs no build. A test holds `_native.pyi` to the native module."""
    for module in ("allhands", "allhands.cuda", "allhands.torch"):
        [names] = (
            ast.literal_eval(node.value)
            for node in parse(module)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        )
        for name in sorted(names):
            yield from python_item(module, definition(module, name))


def python_item(owner: str, node: ast.stmt) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name=name) if is_public(name):
            result = ast.unparse(node.returns) if node.returns else "None"
            yield f"{decorators(node)}{owner}.{name}({ast.unparse(node.args)}) -> {result}"
        case ast.AnnAssign(target=ast.Name(id=name)) if is_public(name):
            yield f"{owner}.{ast.unparse(node)}"
        case ast.ClassDef(name=name):
            # The package cannot import itself, so its modules have another name for its `Error`.
            bases = ", ".join(map(ast.unparse, node.bases)).replace("_errors.Error", "allhands.Error")
            yield f"{decorators(node)}class {owner}.{name}({bases})"
            for member in node.body:
                yield from (f"    {line}" for line in python_item(name, member))
            attributes = re.findall(r"\bself\.([a-z]\w*) = ", ast.unparse(node))
            yield from (f"    {name}.{attribute}" for attribute in sorted(set(attributes)))


def definition(module: str, name: str) -> ast.stmt:
    for node in parse(module):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.module and name in (alias.name for alias in node.names):
            return definition(node.module, name)
    raise LookupError(f"{module} does not define {name}")


def parse(module: str) -> list[ast.stmt]:
    stem = ROOT / "python" / module.replace(".", "/")
    [path] = filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")])
    return ast.parse(path.read_text()).body


def decorators(node: ast.ClassDef | ast.FunctionDef) -> str:
    return "".join(f"@{ast.unparse(decorator)} " for decorator in node.decorator_list).replace("@overload ", "")


def is_public(name: str) -> bool:
    return not name.startswith("_") or name.endswith("__")


def c() -> Iterator[str]:
    """Reads the header, which `c/header` holds to the source. A struct is one line: its layout is a promise."""
    header = re.sub(r"//.*", "", (ROOT / "c/include/allhands.h").read_text()).replace("ALLHANDS_UNREAD_ ", "")
    yield from sorted(re.findall(r"^#define \w+ -?\d+$", header, re.MULTILINE))
    code = re.sub(r"^#ifdef __cplusplus.*?^#endif|^#[^\n]*", "", header, flags=re.MULTILINE | re.DOTALL)
    yield from sorted(
        " ".join(declaration.split()) for declaration in re.findall(r"(?:[^;{]|{.*?})+;", code, re.DOTALL)
    )


def command_line() -> Iterator[str]:
    """Asks the program, which is built with the tests' features so as to share their build."""
    run("cargo", "build", "--locked", "--all-features", "--bins", "--examples")
    program = str(TARGET / "debug" / "allhands")
    yield from flags(program, [])

    # On one core the doctor has something to find.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for command in map(str.split, JSON_COMMANDS):
        yield from sorted(set(fields(f"{command[0]} --json: ", json.loads(run(program, *command, "--json")))))

    settings = re.findall(r"^    (\w+): .*;$", (ROOT / "src/settings/table.rs").read_text(), re.MULTILINE)
    [others] = re.findall(r"const OTHERS: .*? = (.*?);", (ROOT / "src/settings/spelling.rs").read_text(), re.DOTALL)
    yield from sorted(f"ALLHANDS_{name.upper()}" for name in settings + ast.literal_eval(others))


def flags(program: str, command: list[str]) -> Iterator[str]:
    text = run(program, *command, "-h")
    yield re.findall(r"^Usage: (.*)", text, re.MULTILINE)[0]
    for flag, meaning in re.findall(r"^ {2,6}(-\S+(?: \S+)*)(.*)", text, re.MULTILINE):
        yield " ".join(["   ", flag, *re.findall(r"\[possible values: .*?\]", meaning)])
    for name in re.findall(r"^  (\w+)", text.partition("Commands:\n")[2].partition("\n\n")[0], re.MULTILINE):
        if name != "help":
            yield from flags(program, [*command, name])


def fields(path: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{path}.{name}"
            yield from fields(f"{path}.{name}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{path}[]", inner)


def run(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    sys.exit(main())
