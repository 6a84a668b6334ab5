"""What we require of pip, and packages that it has really installed: ours from git, and a third party's patches."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.runs import install
from yunmo_megatron.hopper import TRITON_VERSIONS

ROOT = Path(__file__).parent.parent
METADATA = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TRITON_OF_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9"}
"""The Triton that each release of PyTorch pins."""


def requirements(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def allows(name, version, lines=METADATA["dependencies"]):
    return requirements(lines)[name].specifier.contains(version, prereleases=True)


@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36914.nv26.02", "2.11.0+cu130", "2.16.1", "2.17.0a0+abc"])
def test_an_installed_torch_and_its_triton_stay(version):
    assert allows("torch", version)
    assert not [name for name in requirements(METADATA["dependencies"]) if "triton" in name]


def test_every_torch_that_pip_may_take_brings_a_triton_that_runs_the_hopper_kernels():
    releases = [f"{major}.{minor}" for major in (2, 3) for minor in range(40)]
    brought = {TRITON_OF_TORCH.get(release) for release in releases if allows("torch", f"{release}.0")}
    assert brought == set(TRITON_VERSIONS)


def test_transformers_has_a_kimi_linear_that_runs_on_a_cpu_beside_fla():
    assert not allows("transformers", "5.24.1") and allows("transformers", "5.25.0")


def test_the_te_extra_takes_cuda_13_and_a_torch_whose_cublas_it_loads_with():
    extra = METADATA["optional-dependencies"]["te"]
    assert requirements(extra)["transformer-engine"].extras == {"core-cu13", "pytorch"}
    assert not allows("torch", "2.14.1", extra) and allows("torch", "2.16.0", extra) and allows("torch", "2.16.0")


def test_every_dependency_has_a_lower_bound_and_a_tested_version_within_its_bounds():
    pins = requirements(line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#")
    for name in requirements(METADATA["dependencies"]):
        (pin,) = pins[name].specifier
        assert allows(name, pin.version) and not allows(name, "0.0.1"), name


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
py-modules = ["sound", "needy", "broken", "hungry"]
[project.entry-points."yunmo_megatron.patches"]
sound = "sound:patch"
needy = "needy:patch"
broken = "broken:patch"
hungry = "hungry:patch"
"""
MODULES = {
    "sound": "patch = Patch('sound', 'Shouts')\npatch.after('shlex:quote')(lambda text, settings: text.upper())",
    "needy": "patch = Patch('needy', 'Needs more', supports={'not-installed': '>1'})\npatch.uses('not_installed:f')",
    "broken": "import not_installed",
    "hungry": """
from yunmo_megatron import Option
patch = Patch("hungry", "Keeps a cache", options={"gib": Option(1)})

@patch.check
def whole_model(run, options):
    if run.mesh.pipeline > 1:
        yield "hungry needs the whole model on a rank."

@patch.estimate
def cache(stage, options):
    stage.execution.extra_device_bytes += options["gib"] * 2**30
""",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which pip has installed a third party's patches."""
    (source := tmp_path_factory.mktemp("third-party") / "theirs").mkdir()
    (source / "pyproject.toml").write_text(PROJECT)
    for name, body in MODULES.items():
        (source / f"{name}.py").write_text(f"from yunmo_megatron import Patch\n{body}\n")
    install(source, site := source.parent / "site")
    return site


def test_a_third_partys_patch_refuses_a_layout_and_adds_to_the_memory_estimate(site):
    def yunmo(command):
        return python(site, "-m", "yunmo_megatron", *command.split())

    plain, hungry = (
        json.loads(yunmo(f"plan --json --device cuda --recipe dense-1b {flags}").stdout)["memory"]["device_gib"]
        for flags in ("", "--patch hungry --set hungry.gib=3")
    )
    assert hungry - plain == pytest.approx(3, rel=0.1)
    layout = "--recipe tiny-dense --patch hungry --pipeline-model-parallel-size 2"
    refused = yunmo(f"plan {layout}")
    assert refused.returncode == 2 and "hungry needs the whole model on a rank" in refused.stderr
    assert "--pipeline-model-parallel-size 1" in refused.stderr  # the planner asked the patch about other layouts


def test_a_third_partys_patches_load_and_one_that_cannot_matters_only_when_named(site):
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
