"""Seconds from launch to the end of `hybrid-1b`'s first step, with every cache empty."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import Report, arguments

CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "YUNMO_CACHE_DIR", "XDG_CACHE_HOME"

if __name__ == "__main__":
    report = Report(arguments(__doc__).json)
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics")
        command = "-m torch.distributed.run --standalone -m yunmo_megatron train --recipe hybrid-1b --patch muonclip"
        command += f" --exit-interval 1 --metrics {metrics} --log-dir {folder}"
        began = time.time()
        subprocess.run(
            [sys.executable, *command.split()],
            env=os.environ | {name: f"{folder}/{name}" for name in CACHES},
            check=True,
        )
        report.add("Start-up", [{"seconds to the end of step 1": metrics.stat().st_mtime - began}])
