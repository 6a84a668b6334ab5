"""Packages that pip has really installed: ours from a git URL, and a third party's patches."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.runs import install

ROOT = Path(__file__).parent.parent


def python(site, *words):
    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *words], cwd=site.parent, env=environment, capture_output=True, text=True)


def test_the_committed_tree_installs_whole_and_trains_outside_the_checkout(tmp_path):
    install(f"git+file://{ROOT}", site := tmp_path / "site")
    tracked = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=ROOT, text=True).split()
    shipped = [f"yunmo_{name}" if name.startswith("patches/") else name for name in tracked]
    assert [name for name in shipped if name.startswith("yunmo_") and not (site / name).exists()] == []
    assert not (site / "patches").exists() and not (site / "tests").exists()
    program = "import yunmo_megatron.cli as cli, yunmo_patches; print(cli.main(), cli.__file__, yunmo_patches.__file__)"
    done = python(site, "-c", program, "train", "--recipe", "tiny", "--train-iters", "1", "--verbose")
    assert f"0 {site}/yunmo_megatron/cli/__init__.py {site}/yunmo_patches/__init__.py" in done.stdout, done.stderr


PROJECT = """
[project]
name = "theirs"
version = "1"
[tool.setuptools]
py-modules = ["sound", "needy", "broken"]
[project.entry-points."yunmo_megatron.patches"]
sound = "sound:patch"
needy = "needy:patch"
broken = "broken:patch"
"""
MODULES = {
    "sound": "patch = Patch('sound', 'Shouts')\npatch.after('shlex:quote')(lambda text, settings: text.upper())",
    "needy": "patch = Patch('needy', 'Needs more', supports={'not-installed': '>1'})\npatch.uses('not_installed:f')",
    "broken": "import not_installed",
}


def test_a_third_partys_patches_load_and_one_that_cannot_matters_only_when_named(tmp_path):
    (source := tmp_path / "theirs").mkdir()
    (source / "pyproject.toml").write_text(PROJECT)
    for name, body in MODULES.items():
        (source / f"{name}.py").write_text(f"from yunmo_megatron import Patch\n{body}\n")
    install(source, site := tmp_path / "site")
    listed = json.loads(python(site, "-m", "yunmo_megatron", "patches", "--json").stdout)
    assert {"sound", "needy", "broken", "ulysses"} <= {row["name"] for row in listed}
    program = """
import shlex, yunmo_megatron
for name in ("sound", "needy", "broken"):
    try:
        with yunmo_megatron.apply(name, defaults=False):
            print(shlex.quote("loud"))
    except yunmo_megatron.PatchError as error:
        print(error)
"""
    output = python(site, "-c", program).stdout
    assert output.startswith("LOUD\n") and "needs not-installed>1" in output and "installed but does not load" in output
