"""`yunmo prepare` on JSON Lines, beside its tokenizer's own batch call on text that is already in memory."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path

from benchmarks.report import Report, Row, arguments
from yunmo_megatron.cli import main
from yunmo_megatron.data.builtin import builtin_documents
from yunmo_megatron.data.tokenizers import load_tokenizer

TOKENIZER, DOCUMENT_CHARACTERS = "HuggingFaceTB/SmolLM2-135M", 4000


def documents() -> list[str]:
    text = "".join(builtin_documents())
    return [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]


def measure(copies: int) -> Row:
    """In a process of its own, for the sake of the peak. Loading the tokenizer counts for neither side."""
    texts, tokenizer = documents(), load_tokenizer(TOKENIZER).tokenizer
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.jsonl")
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for _ in range(copies) for text in texts)
        size, began = path.stat().st_size, time.perf_counter()
        main(["prepare", str(path), "--output", f"{folder}/data", "--tokenizer", TOKENIZER])
    ours = time.perf_counter() - began
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    began = time.perf_counter()
    tokens = sum(sum(map(len, tokenizer(list(batch)).input_ids)) for batch in batched(texts * copies, 1000))
    theirs = time.perf_counter() - began
    return {
        "input, MB": round(size / 1e6),
        "prepare, tokens/s": tokens / ours,
        "tokenizer, tokens/s": tokens / theirs,
        "ratio": theirs / ours,
        "peak MiB": peak,
    }


if __name__ == "__main__":
    report = Report(arguments(__doc__).json)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        report.add(f"{TOKENIZER} on {multiprocessing.cpu_count()} cores", list(pool.map(measure, (2, 20))))
