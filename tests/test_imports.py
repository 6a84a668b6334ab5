"""Imports run one way, and the quick commands never reach torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LIBRARIES = ("attention", "kda", "memory", "optim", "sequence", "fused", "hopper")
ABOVE = ("yunmo_megatron.cli", "yunmo_megatron.training", "yunmo_patches")
FORBIDDEN = {
    **dict.fromkeys(("yunmo_megatron/registry", "yunmo_megatron/config"), (*ABOVE, "torch", "megatron")),
    **{f"yunmo_megatron/{name}": (*ABOVE, "yunmo_megatron.registry", "megatron") for name in LIBRARIES},
    "yunmo_megatron/data": ABOVE,
    "yunmo_megatron/hub": ABOVE,
    "patches": ABOVE[:2],
    "yunmo_megatron/training": ("yunmo_megatron.cli", "yunmo_patches"),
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
