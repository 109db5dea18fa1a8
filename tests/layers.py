#!/usr/bin/env python3
"""Checks that imports run one way: no circle among files or among sibling folders, and `src/` keeps to its layers.

A name counts as coming from the file that defines it, through any re-exports. Tests and comments do not count.
"""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

LAYERS = [
    ["testing"],
    ["group"],
    ["cuda", "progress", "capabilities"],
    ["collective", "message"],
    ["device"],
    ["executor", "insight"],
]
"""The modules of `src/`, top first. Each may use only lower lines. Those that are not listed lie below all of these."""

Module = tuple[str, ...]
Graph = dict[Module, set[Module]]


class Crate:
    """The modules of one Rust crate, from the text of its files by their paths below `src/`."""

    def __init__(self, files: dict[str, str]) -> None:
        texts = {module_of(path): text for path, text in files.items() if path != "main.rs"}
        tests = {(*module, name) for module, text in texts.items() for name in re.findall(TEST_FILE, text)}
        self.code = {
            module: re.sub(COMMENT, "", re.split(TEST_BLOCK, text)[0])
            for module, text in texts.items()
            if not any(module[: len(test)] == test for test in tests)
        }
        self.uses = {module: list(uses(code)) for module, code in self.code.items()}

    def graph(self) -> Graph:
        graph: Graph = {}
        for module, code in self.code.items():
            body = re.sub(USE, "", code)
            # What a file only re-exports is not something that it depends on.
            paths = [path for name, path, is_public in self.uses[module] if not is_public or has_word(body, name)]
            paths += [tuple(path.split("::")) for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)]
            paths += [path for _, glob, _ in self.uses[module] for path in self.expand(module, glob, body)]
            graph[module] = {found for path in paths if (found := self.resolve(module, path)) not in (None, module)}
        return graph

    def expand(self, module: Module, glob: Module, body: str) -> list[Module]:
        """If `glob` ends in `*`: the names in `body` that come through it, from its source's own imports."""
        source = self.resolve(module, glob[:-1]) if glob[-1] == "*" else None
        imports = self.uses[source] if source is not None else []
        return [(*glob[:-1], name) for name, _, _ in imports if has_word(body, name)]

    def resolve(self, module: Module, path: Module) -> Module | None:
        """The module that defines `path`, as `module` spells it, unless another crate does."""
        for index, name in enumerate(path):
            # Another crate's item may have that crate's name, and an inline module may import from its own file.
            imports = (to for alias, to, _ in self.uses[module] if alias == name)
            imported = [to for to in imports if to[0] != name and to != ("crate", *module, name)]
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif imported:
                return self.resolve(module, imported[0] + path[index + 1 :])
            elif name != "self":
                return module if index > 0 else None
        return module


TEST_FILE = r"#\[cfg\(test\)\]\n(?:#.*\n)*(?:pub\S* )?mod (\w+);"
TEST_BLOCK = r"#\[cfg\((?:all\()?test\b.*\]\n(?:#.*\n)*(?:pub\S* )?mod \w+ \{"
COMMENT = r"(?<!\S)//.*"
USE = r"(pub\S* )?\buse ([\w:{}*,\s]+);"


def module_of(path: str) -> Module:
    parts = Path(path).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "__init__") else parts


def has_word(text: str, word: str) -> bool:
    return re.search(rf"\b{re.escape(word)}\b", text) is not None


def uses(code: str) -> Iterator[tuple[str, Module, bool]]:
    """Each name that `code` imports, with its path and whether it is re-exported."""
    for public, tree in re.findall(USE, code):
        prefixes: list[Module] = [()]
        for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
            words, _, alias = text.strip().partition(" as ")
            path = prefixes[-1] + tuple(word for word in words.split("::") if word)
            if delimiter == "{":
                prefixes.append(path)
            elif words:
                path = path[:-1] if path[-1] == "self" else path
                yield alias or path[-1], path, bool(public)
            if delimiter == "}":
                prefixes.pop()


def python_graph(package: str, files: dict[str, str]) -> Graph:
    """Imports inside functions count too. Importing a module does not count as importing the packages around it."""
    trees = {module_of(path): ast.parse(text) for path, text in files.items()}
    graph: Graph = {module: set() for module in trees}
    for file in files:
        module = module_of(file)
        for node in ast.walk(trees[module]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = source_of(node, Path(package, file)) if isinstance(node, ast.ImportFrom) else ""
                for first, *path in ((prefix + alias.name).split(".") for alias in node.names):
                    target = tuple(path) if tuple(path) in trees else tuple(path[:-1])
                    if first == package and target != module:
                        graph[module].add(target)
    return graph


def source_of(node: ast.ImportFrom, file: Path) -> str:
    """The full name of what `file` imports from, with a dot at its end."""
    folder = file.parts[: -node.level] if node.level else ()
    return "".join(f"{part}." for part in (*folder, node.module) if part)


def circles(graph: Graph) -> Iterator[str]:
    """One circle among the files, if there is any, and one among the children of each folder."""
    folders: dict[Module, Graph] = defaultdict(lambda: defaultdict(set))
    for module, targets in graph.items():
        for target in targets:
            depth = next((depth for depth, (a, b) in enumerate(zip(module, target, strict=False)) if a != b), None)
            if depth is not None:
                folders[module[:depth]][module[: depth + 1]].add(target[: depth + 1])
    for part in [graph, *folders.values()]:
        try:
            graphlib.TopologicalSorter(part).prepare()
        except graphlib.CycleError as error:
            yield "a circle: " + " uses ".join(name(module) for module in reversed(error.args[1]))


def misplaced(graph: Graph) -> Iterator[str]:
    levels = {module: level for level, line in enumerate(LAYERS) for module in line}
    for module, targets in graph.items():
        for target in targets:
            leaves_its_module = module and target and module[0] != target[0]
            if leaves_its_module and target[0] in levels and levels[target[0]] <= levels.get(module[0], len(LAYERS)):
                yield f"{name(module)} uses {name(target)}, which is not in a lower layer"


def name(module: Module) -> str:
    return "/".join(module) or "the root"


def read(folder: Path, *patterns: str) -> dict[str, str]:
    paths = (path for pattern in patterns for path in folder.rglob(pattern))
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def check_that_it_can_fail() -> None:
    files = {
        "lib.rs": "mod device; mod group; pub use crate::group::Group;",
        "group/mod.rs": "mod handle; pub use self::handle::Group;",
        "group/handle.rs": "use crate::{device::{self, Stager}}; pub struct Group;",
        "device.rs": "pub struct Stager; // crate::Group",
    }
    assert not [*circles(Crate(files).graph()), *misplaced(Crate(files).graph())]
    for way in ["type T = crate::Group;", "use crate::*; type T = Group;", 'f("tcp://", crate::Group);']:
        graph = Crate({**files, "device.rs": f"pub struct Stager; {way}"}).graph()
        assert len([*circles(graph)]) == 2 and len([*misplaced(graph)]) == 1
    assert [*circles(python_graph("p", {"a.py": "from . import b", "b/__init__.py": "from ..a import x"}))]
    assert [*circles(python_graph("p", {"a.py": "from p import b", "b.py": "def f():\n from p.a import x"}))]


def main() -> int:
    check_that_it_can_fail()
    folders = sorted(path.parent for path in [*ROOT.glob("src/lib.rs"), *ROOT.glob("*/src/lib.rs")])
    graphs = {folder: Crate(read(folder, "*.rs")).graph() for folder in folders}
    graphs[ROOT / "python/allhands"] = python_graph("allhands", read(ROOT / "python/allhands", "*.py", "*.pyi"))
    faults = [(folder, fault) for folder, graph in graphs.items() for fault in circles(graph)]
    faults += [(ROOT / "src", fault) for fault in misplaced(graphs[ROOT / "src"])]
    for folder, fault in faults:
        print(f"{folder.relative_to(ROOT)}: {fault}")
    files, imports = sum(map(len, graphs.values())), sum(len(to) for graph in graphs.values() for to in graph.values())
    print(f"{len(faults)} faults among {imports} imports of {files} files")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
