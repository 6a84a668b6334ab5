"""One rank of two layers of Llama 3.1 405B under one- and two-dimensional tensor parallelism, by `yunmo rehearse`.

It counts what the rank sends, beside the estimate of `yunmo plan`. On a GPU it also measures the rank's compute time
and memory, with local copies in place of collectives. On CPU, widths and lengths are 1/64 of the model's, so only the
ratios of the bytes carry over.
"""

import json
import subprocess
import sys
import tempfile
from typing import Any

import torch

from benchmarks.report import Report, Row, arguments

LAYOUTS = {"16": (16, 0), "8x2": (8, 2), "4x4": (4, 4), "32": (32, 0), "8x4": (8, 4)}
_AXES = "tensor", "tensor_x", "tensor_y", "context"
_MIB = 2**20


def _json_of(*words: str) -> Any:
    command = [sys.executable, "-m", "yunmo_megatron", *words, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure(name: str, on_gpu: bool) -> Row:
    (x, y), shrink = LAYOUTS[name], 1 if on_gpu else 64
    sizes = {"hidden-size": 16_384, "ffn-hidden-size": 53_248, "seq-length": 8192}
    flags = (
        "--recipe dense-1b --num-layers 2 --num-attention-heads 128 --vocab-size 256 --make-vocab-size-divisible-by 8 "
        "--micro-batch-size 1 --global-batch-size 2 --mock-data --tokenizer-type NullTokenizer "
        f"--world-size {x * (y or 1)}"
    ).split()
    flags += [f"--{flag}={size // shrink}" for flag, size in sizes.items()] + ["--patch=cpu"] * (not on_gpu)
    flags += [f"--tp-x={x}", f"--tp-y={y}"] if y else [f"--tensor-model-parallel-size={x}", "--sequence-parallel"]
    with tempfile.TemporaryDirectory() as logs:
        (rank,) = _json_of("rehearse", *flags, "--timed-steps=3", f"--log-dir={logs}")["ranks"]
    estimated = _json_of("plan", *flags)["sent_gib_per_step"]
    row = {
        "layout": name,
        "counted MiB": sum(own["sent_bytes"] for own in rank["projected"]["collectives"]) / _MIB,
        "estimated MiB": 1024 * sum(estimated.get(axis, 0) for axis in _AXES),
    }
    measured = rank["measured"]
    timed = {"micro-batch ms": 1e3 * measured["micro_batch_seconds"], "peak GiB": measured["peak_memory_gib"]}
    return row | (timed if on_gpu else {}) | {"collectives": rank["projected"]["collectives"]}


if __name__ == "__main__":
    args = arguments(__doc__, list(LAYOUTS))
    Report(args.json).add("a rank's step", [measure(name, torch.cuda.device_count() > 0) for name in args.only])
