import pytest

from yunmo_megatron.cli import main


@pytest.fixture
def prepare(tmp_path):
    """Writes one file and prepares it as `out/data`. Gives the exit status."""

    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["prepare", str(tmp_path / name), "--output", str(tmp_path / "out/data"), *flags])

    return run
