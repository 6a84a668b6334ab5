"""Keeping what Triton's autotuner found, as presets."""

from pathlib import Path

from yunmo_megatron.config.presets import CONFIG_KEYS, card_name, read_presets, tuned_presets_path, write_presets
from yunmo_megatron.config.tuned import KernelPresets
from yunmo_megatron.registry import Handle


def keep_tuned(handle: Handle, output: Path | None) -> str:
    """Presets that the file already has for other kernels stay."""
    import torch
    import triton

    autotuned = handle.settings["kernel-presets"].store(KernelPresets).autotuned
    if not autotuned:
        return "No kernel needed tuning, so nothing was written."
    tuned = {name: {key: getattr(kernel.best_config, key) for key in CONFIG_KEYS} for name, kernel in autotuned.items()}
    path = output or tuned_presets_path(card_name(torch.cuda.get_device_capability()))
    earlier = read_presets(path) if path.exists() else {}
    write_presets(path, earlier | tuned, f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")
    return f"Tuned {len(tuned)} kernels; the presets are in {path}."
