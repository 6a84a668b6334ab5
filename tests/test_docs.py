"""The manual's examples run, and its reference agrees with the code.

Each page's blocks run in order, in one folder. A block whose first line is a comment with a file's name is that
file. A training command that needs GPUs is planned instead.
"""

import json
import os
import re
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.ranks import launch
from tests.runs import install
from yunmo_megatron import TrainingEngineConfig
from yunmo_megatron.cli import main
from yunmo_megatron.cli.inspecting import on_when
from yunmo_megatron.config.model import ModelGeometry
from yunmo_megatron.config.recipe import built_in_recipes
from yunmo_megatron.registry import Catalog

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def in_folder(folder, function, *args):

    os.chdir(folder)
    sys.path.insert(0, str(folder / "site"))
    return function(*args) or 0


def run_python(source):
    exec(source, {})


def run(folder, function, *args, world=1):
    statuses, output = launch(in_folder, world, folder, function, *args)
    assert statuses == [0] * world, f"{args}\n{output[-3000:]}"
    return output


def run_command(folder, words):
    if words[0] in ("scripts/quickstart.sh", "scripts/test.sh"):  # these are how the tests come to run at all
        assert (ROOT / words[0]).stat().st_mode & 0o100
    elif words[:2] == ["pip", "install"]:
        install(folder / words[2], folder / "site")
    elif words[0] == "yunmo":
        assert "WARNING" not in run(folder, main, words[1:])
    elif "eval" in words:
        run(folder, main, words[words.index("eval") :], world=int(words[words.index("--nproc-per-node") + 1]))
    else:
        own = dict(pairwise(words))
        world = int(own.get("--nproc-per-node", 8)) * int(own.get("--nodes", 1))
        arguments = words[words.index("--recipe") :]
        if own["--recipe"].startswith("tiny"):
            run(folder, main, ["train", *arguments], world=world)
        else:
            assert main(["plan", "--device", "cuda", "--world-size", str(world), *arguments]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page, tmp_path):
    text = page.read_text()
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", text)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or re.search(f"(?mi)^#+ {anchor.replace('-', '[- ]')}$", target.read_text())
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/licence.txt").write_text((ROOT / "LICENSE").read_text())
    for language, block in re.findall(r"(?ms)^```(sh|python|yaml|toml)\n(.*?)^```", text):
        if name := re.match(r"# (\S+\.\w+)\n", block):
            (tmp_path / name[1]).parent.mkdir(exist_ok=True)
            (tmp_path / name[1]).write_text(block)
        elif language == "python":
            run(tmp_path, run_python, block)
        else:
            for line in filter(None, block.replace("\\\n", " ").splitlines()):
                run_command(tmp_path, shlex.split(line, comments=True))


def documented_defaults(text):
    return {name: json.loads(value) for name, value in re.findall(r"(?m)^\| `([a-z_]+)` \| `([^`]*)` \|", text)}


def test_the_page_of_patches_is_the_registrys():
    sections = dict(re.findall(r"(?ms)^## (\S+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/patches.md").read_text()))
    assert list(sections) == [patch.name for patch in Catalog.installed()]
    for patch in Catalog.installed():
        text, options = sections[patch.name], patch.options
        assert all(words in text for words in (patch.summary, on_when(patch), *(o.summary for o in options.values())))
        assert documented_defaults(text) == json.loads(json.dumps({key: o.default for key, o in options.items()}))


def test_the_page_of_recipes_has_every_field_and_recipe():
    text = (ROOT / "docs/engine-and-recipes.md").read_text()
    assert documented_defaults(text) == TrainingEngineConfig().to_dict() | ModelGeometry().to_dict()
    assert all(f"`{name}`" in text for name in built_in_recipes())
