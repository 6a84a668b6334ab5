"""The shape of the source: imports run one way, types are stated, and the quick commands never reach torch."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LIBRARIES = ("attention", "kda", "memory", "optim", "sequence", "fused", "hopper", "fp8", "tp2d")
ABOVE = ("yunmo_megatron.cli", "yunmo_megatron.training", "yunmo_patches")
FORBIDDEN = {
    **{f"yunmo_megatron/{name}": (*ABOVE, "torch", "megatron") for name in ("config", "planning")},
    "yunmo_megatron/registry": (*ABOVE, "yunmo_megatron.planning", "megatron"),
    "yunmo_megatron/model": (*ABOVE, "yunmo_megatron.planning", "yunmo_megatron.registry"),
    "yunmo_megatron/checkpoints": ABOVE,
    **{f"yunmo_megatron/{name}": (*ABOVE, "yunmo_megatron.registry", "megatron") for name in LIBRARIES},
    "yunmo_megatron/data": ABOVE,
    "yunmo_megatron/hub": ABOVE,
    "patches": ABOVE[:2],
    "yunmo_megatron/verification": ("yunmo_megatron.cli", "yunmo_patches"),
    "yunmo_megatron/training": ("yunmo_megatron.cli", "yunmo_patches"),
}
SOURCES = {
    ".".join((package, *path.relative_to(ROOT / folder).with_suffix("").parts)).removesuffix(".__init__"): path
    for package, folder in (("yunmo_megatron", "yunmo_megatron"), ("yunmo_patches", "patches"))
    for path in (ROOT / folder).rglob("*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    found = {(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported(path)}
    banned = tuple(f"{prefix}." for prefix in FORBIDDEN[folder])
    assert found and not [(file, name) for file, name in found if f"{name}.".startswith(banned)]


def test_no_module_imports_itself_through_others():
    """Imports inside functions and those for the type checker count too."""
    graph = {}
    for module, path in SOURCES.items():
        targets = {name if name in SOURCES else name.rpartition(".")[0] for name in imported(path)}
        graph[module] = targets & SOURCES.keys() - {module}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES) > 100


def test_few_parameters_are_bare_any():
    nodes = [node for path in SOURCES.values() for node in ast.walk(ast.parse(path.read_text()))]
    types = [ast.unparse(node.annotation) for node in nodes if isinstance(node, ast.arg) and node.annotation]
    assert types.count("Any") < 0.03 * len(types)


def test_each_patch_is_declared_on_one_screen():
    declarations = [*ROOT.glob("patches/*.py"), *ROOT.glob("patches/*/__init__.py")]
    assert [path.name for path in declarations if len(path.read_text().splitlines()) > 80] == []


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("patches", 0),
        ("plan --recipe kimi-linear-48b --device cuda --world-size 64", 0),
        ("train --recipe tiny --set engine.recurrent_segment_tokens=100", 2),
        ("plan --recipe tiny --patch muonclip --fp16", 2),
        ("train --recipe tiny --hiden-size 8", 2),
        ("train --recipe tiny --tensor-model-parallel-size 3", 2),
    ],
)
def test_listing_planning_and_refusing_import_neither_torch_nor_megatron(command, status):
    program = "import sys, yunmo_megatron.cli as cli; print(cli.main(), {'torch', 'megatron'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", program, *command.split()], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == f"{status} set()" and "Traceback" not in done.stderr
