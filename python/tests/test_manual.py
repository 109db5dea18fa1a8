"""The manual's programs that need torch, and the stub from which the public surface is read."""

import ast
import inspect
import re
from pathlib import Path

from allhands import _native
from ranks import PYTHON, TORCHRUN, run

ROOT = Path(__file__).parents[2]


def snippet(page, language):
    """The first block of code in that language."""
    return re.search(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)[1]


def test_the_readme_chooses_this_backend():
    ending = "import torch; dist.all_reduce(one := torch.ones(1)); print(dist.get_backend(), one.item())"
    program = snippet("README.md", "python") + ending
    assert run(PYTHON, "-m", "allhands", "run", "--ranks", 2, "--", PYTHON, "-c", program).count("allhands 2.0") == 2


def test_the_first_program_runs_under_torchrun(tmp_path):
    (first := tmp_path / "first.py").write_text(snippet("docs/getting-started.md", "python"))
    output = run(*TORCHRUN, first)
    assert sorted(re.findall(r"rank (\d) of 2 has \[3, 20\]", output)) == ["0", "1"]


def test_the_stub_has_the_native_members_and_their_parameters():
    stub = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text())
    for declared in (node for node in stub.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"):
        native = getattr(_native, declared.name)
        members = {node.name: node for node in declared.body if isinstance(node, ast.FunctionDef)}
        public = [name for name in members if name[0] != "_"]
        assert sorted(public) == sorted(name for name in vars(native) if name[0] != "_"), declared.name
        for name in (name for name in public if callable(getattr(native, name))):
            parameters = [node.arg for node in ast.walk(members[name].args) if isinstance(node, ast.arg)]
            assert parameters == list(inspect.signature(getattr(native, name)).parameters), name
