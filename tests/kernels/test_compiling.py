"""What the installed Triton makes of our kernels for Hopper, and where they are chosen. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode

from yunmo_megatron import hopper
from yunmo_megatron.hopper.symmetric import pairs_of_blocks
from yunmo_megatron.optim import kernels, operations

ROOT = Path(__file__).parents[2]
GLUON = "_attention_forward", "_attention_backward", "_product"
EVENTS = {
    "init": r"mbarrier\.init",
    "arrive": r"mbarrier\.arrive\.shared",
    "wait": r"mbarrier\.try_wait",
    "sync": r"\b(?:bar|barrier)\.sync",
    "fence": r"fence\.proxy\.async",
    "load": r"cp\.async\.bulk\.tensor\.\dd\.shared",
    "store": r"cp\.async\.bulk\.tensor\.\dd\.global",
    "read": r"ldmatrix|ld\.shared",
    "write": r"stmatrix|st\.shared",
    "multiply": r"wgmma\.mma_async",
    "finish": r"wgmma\.wait_group",
}


def events(ptx):
    """The instructions that touch or order shared memory, as words in the text's order, with repeats left out."""
    found = re.finditer("|".join(f"(?P<{name}>{pattern})" for name, pattern in EVENTS.items()), ptx)
    return re.sub(r"\b(\w+)( \1\b)+", r"\1", " ".join(match.lastgroup for match in found))


def compiled_by(module, cache):
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", module], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_kernels_of_kda_and_of_experts_compile(tmp_path):
    compiled = compiled_by("tests.kernels.compiling_hybrid", tmp_path)
    assert {"kda_within_chunks", "kda_scan", "kda_input_gradients", "_product"} <= {k["name"] for k in compiled}
    for kernel in compiled:
        name, order = kernel["name"], events(kernel["ptx"])
        assert kernel["shared"] <= 227 * 1024 and not kernel["lost"], name
        assert "Performance Loss" not in kernel["log"], name
        if name in ("kda_within_chunks", "kda_input_gradients"):
            assert not re.search(r"(write|fence) (read )?(multiply|load)", order), "all warps write, fence, then meet"
        if name == "kda_within_chunks":
            assert kernel["ptx"].rindex("mbarrier.inval") > kernel["ptx"].rindex("stmatrix"), "no tile replaces it"


def test_every_kernel_compiles_with_its_barriers_and_without_stalls(tmp_path):
    """One test, so that parallel workers do not each compile."""
    compiled = compiled_by("tests.kernels.compiling", tmp_path)
    assert len(compiled) == 23 and sum(kernel["name"] in GLUON for kernel in compiled) == 7
    for kernel in compiled:
        name, log = kernel["name"], kernel["log"]
        assert kernel["shared"] <= 227 * 1024, name
        assert not kernel["lost"], name
        assert "Performance Loss" not in log, log  # serialized products, or an ignored `setmaxnreg`
        crowded = name == "_attention_backward" and "m64n128k16" in kernel["ptx"]  # heads of 128
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= (96 if crowded else 32), log  # a few may spill
        if name in GLUON:
            assert_ordered(name, events(kernel["ptx"]))
        elif name == "_symmetric_chain":
            order = events(kernel["ptx"].replace("bar.warp.sync", "bar.sync"))  # one partition is a single warp
            assert order.count("arrive") == order.count("sync arrive") and "write fence sync arrive" in order
            assert re.search(r"wait_group 0;.*?bar\.sync.*?release", kernel["ptx"], re.S), (
                "stores land before they count"
            )


def assert_ordered(name, order):
    assert re.search(r"init fence (load |write )*sync", order), "no warp may use a barrier before it is initialized"
    assert order.count("arrive") == order.count("sync arrive") > 0, "one thread arrives for all warps"
    assert order.count("store") == order.count("write fence sync store"), "the copy engine must see all writes"
    assert not re.search(r"(wait|read|write|multiply|finish) load", order), "a refill waits for all warps"
    if name == "_attention_forward":
        assert order.count("arrive") == order.count("finish sync arrive"), "a stage is released once it has been read"
    elif name == "_attention_backward":
        written = order.count("wait write fence sync arrive")
        assert written == 4, "both loops of both groups wait for room, then make their tile visible to the products"
        assert order.count("arrive") == written + order.count("finish sync arrive")
    else:
        assert re.search(r"wait write (sync write )?sync arrive", order), "a tile is written once there is room"


@pytest.fixture
def gpu(monkeypatch):
    """Call it to say which GPU `cuda:0` is."""

    def pretend(capability, hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        return torch.device("cuda", 0)

    for module, name in ((hopper, "is_hopper"), (hopper, "obstacle"), (operations, "has_copy_engine")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)  # without its cache
    return pretend


@pytest.mark.parametrize(
    ("version", "runs"),
    [("3.5.1", False), ("3.6.0", True), ("3.6.0+git9844da95", True), ("3.9.0", True), ("3.60.0", False)],
)
def test_the_hopper_kernels_run_only_on_a_checked_triton(gpu, monkeypatch, version, runs):
    monkeypatch.setattr(triton, "__version__", version)
    reason = f"Triton {version} is not {hopper.TRITON_VERSIONS[0]} to {hopper.TRITON_VERSIONS[-1]}"
    assert hopper.obstacle(gpu((9, 0)), torch.bfloat16) == (None if runs else reason)


@pytest.mark.parametrize(
    ("capability", "hip", "chosen"),
    [((8, 0), None, False), ((8, 9), None, False), ((9, 0), None, True), ((10, 0), None, True), ((9, 4), "7.0", False)],
    ids=["A100", "L40", "H100", "B200", "MI300"],
)
def test_muon_takes_its_symmetric_kernel_only_where_tiles_load_whole(gpu, monkeypatch, capability, hip, chosen):
    calls = []
    monkeypatch.setattr(kernels, "symmetric_product", lambda *arguments: calls.append(arguments))
    with FakeTensorMode():
        x = torch.empty(2, 512, 1024, dtype=torch.float16, device=gpu(capability, hip))
        result = operations.symmetric_product(x, x)
    assert len(calls) == chosen and (chosen or result.shape == (2, 512, 512))


@pytest.mark.parametrize("count", range(1, 20))
def test_the_jobs_of_a_symmetric_product_cover_one_of_each_block_and_its_mirror_image(count):
    pairs = pairs_of_blocks(count)
    blocks = [tuple(sorted((row, column))) for row, *columns in pairs for column in set(columns)]
    assert sorted(blocks) == [(row, column) for row in range(count) for column in range(row, count)]
    assert len(pairs) == -(-len(blocks) // 2)
