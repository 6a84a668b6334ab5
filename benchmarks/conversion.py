"""The peak memory and the time of `import-hf` and `export-hf`, on a Qwen3-MoE of two shards and on one of ten."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.report import Report, Row, arguments
from yunmo_megatron.cli import main
from yunmo_megatron.hub.shard_writer import write_tensors

SHARD_GIB, HIDDEN, WIDTH, EXPERTS, VOCABULARY = 0.2, 1024, 512, 64, 2048
"""A layer all but fills a shard."""


def write_model(folder: Path, layers: int) -> None:
    from transformers import AutoConfig

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "vocab_size": VOCABULARY}
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, num_attention_heads=8, **sizes)
    config.save_pretrained(folder)
    layer = {f"{norm}_layernorm": (HIDDEN,) for norm in ("input", "post_attention")} | {"mlp.gate": (EXPERTS, HIDDEN)}
    layer |= {f"self_attn.{part}_proj": (HIDDEN // (1 + (part in "kv")), HIDDEN) for part in "qkvo"}
    layer |= {f"self_attn.{part}_norm": (HIDDEN // 8,) for part in "qk"}
    for expert in range(EXPERTS):
        layer |= {f"mlp.experts.{expert}.{part}_proj": (WIDTH, HIDDEN) for part in ("gate", "up")}
        layer[f"mlp.experts.{expert}.down_proj"] = HIDDEN, WIDTH
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    one = torch.ones((), dtype=torch.bfloat16)
    tensors = {f"{name}.weight": one.expand(shape) for name, shape in shapes.items()}
    write_tensors(folder, tensors, tensors.items(), SHARD_GIB * 2**30)


def measure(*command: object) -> tuple[float, float]:
    """The peak in MiB, and the seconds. In a process of its own, for the sake of the peak."""
    began = time.perf_counter()
    assert main(list(map(str, command))) == 0
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return peak, time.perf_counter() - began


def convert(layers: int) -> Row:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, pool:
        source, ours, out = (Path(name, part) for part in ("in", "ours", "out"))
        write_model(source, layers)
        index = json.loads((source / "model.safetensors.index.json").read_bytes())
        row: Row = {"shards": len(set(index["weight_map"].values())), "GiB": index["metadata"]["total_size"] / 2**30}
        row["import, peak MiB"], row["import, s"] = pool.submit(measure, "import-hf", source, "--output", ours).result()
        export = pool.submit(measure, "export-hf", ours, "--output", out)
        row["export, peak MiB"], row["export, s"] = export.result()
        return row


if __name__ == "__main__":
    Report(arguments(__doc__).json).add("Converting a Qwen3-MoE", [convert(2), convert(10)])
