"""Export a small model of each family, and check that transformers 4 reads it as the installed version does.

    pip install --target /tmp/transformers4 'transformers==4.57.*'
    python -m scripts.read_in_transformers4 /tmp/transformers4 [TOKENIZER ...]

Logits, token ids, the chat template and a generation are compared. Each TOKENIZER is exported with a model as well.
"""

import os
import re
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

import torch
import transformers

TEXT = " It's 12345 été,\n\n  你好!"


def read(folder: Path) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    is_replaced = model.config.model_type == "qwen2"  # transformers 5 gives it Qwen's tokenizer, as the export warns
    tokenizer = (transformers.PreTrainedTokenizerFast if is_replaced else transformers.AutoTokenizer).from_pretrained(
        folder
    )
    chat = [{"role": "user", "content": TEXT}]
    with torch.no_grad():
        return {
            "logits": model(torch.arange(200)[None]).logits,
            "ids": tokenizer(TEXT).input_ids,
            "special": sorted(tokenizer.all_special_ids),
            "chat": tokenizer.chat_template and tokenizer.apply_chat_template(chat, tokenize=False),
            "generated": model.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=3).tolist(),
        }


def export_all(root: Path, tokenizers: list[str]) -> None:
    from tests.hub.models import MODELS, convert, saved_model
    from yunmo_megatron.data.tokenizers import load_tokenizer

    newer = "kimi_linear", "qwen3_5_text", "qwen3_5_moe_text"  # 4 lacks them
    known = [name for name, (model_type, _) in MODELS.items() if model_type not in newer]
    for number, (name, tokenizer) in enumerate(
        [*((name, "bytes") for name in known), *(("llama", t) for t in tokenizers)]
    ):
        work, output = (
            root / f"work{number}",
            root / "exports" / re.sub(r"\W", "_", f"{name} with {Path(tokenizer).name}"),
        )
        saved_model(name, work / "in", vocab_size=load_tokenizer(tokenizer).record()["vocab_size"])
        assert convert("import-hf", work / "in", "--output", work / "ours") == 0
        assert convert("export-hf", work / "ours", "--output", output, "--tokenizer", tokenizer) == 0
        wanted = read(output)
        assert wanted["ids"] == load_tokenizer(tokenizer).encode([TEXT])[0].tolist()[: len(wanted["ids"])], output.name
        torch.save(wanted, output / "wanted.pt")


def compare(exports: Path) -> int:
    assert transformers.__version__.startswith("4."), f"That folder has transformers {transformers.__version__}."
    failures = 0
    for folder in sorted(exports.iterdir()):
        wanted, found = torch.load(folder / "wanted.pt"), read(folder)
        error = (wanted.pop("logits") - found.pop("logits")).abs().max().item()
        differing = ["logits"] * (error > 1e-4) + [key for key in wanted if wanted[key] != found[key]]
        print(f"{folder.name}: logits within {error:.0e}; {f'DIFFERENT {differing}' if differing else 'the same'}")
        failures += bool(differing)
    return int(failures > 0)


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("site", help="a folder with transformers 4 in it")
    parser.add_argument("tokenizers", nargs="*", metavar="TOKENIZER", help="a name on the hub, or a folder")
    parser.add_argument("--compare", type=Path, help="the second half, which runs on transformers 4")
    args = parser.parse_args()
    if args.compare:
        return compare(args.compare)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        export_all(Path(root), args.tokenizers)
        command = [sys.executable, __file__, args.site, "--compare", f"{root}/exports"]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": args.site}, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
