"""Package layout. `patches/` installs as `yunmo_patches`; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["yunmo_megatron", "yunmo_megatron.*"]),
        "yunmo_megatron.recipes",
        "yunmo_patches",
        "yunmo_patches.presets",
        *(f"yunmo_patches.{name}" for name in find_packages("patches")),
    ],
    package_dir={"yunmo_patches": "patches"},
    package_data={
        "yunmo_megatron": ["py.typed"],
        "yunmo_megatron.recipes": ["*.yaml"],
        "yunmo_megatron.planning": ["*.json"],
        "yunmo_patches": ["py.typed"],
        "yunmo_patches.presets": ["*.json"],
    },
)
