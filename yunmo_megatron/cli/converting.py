"""What `import-hf` and `export-hf` share: their progress bar."""

from functools import partial

from rich.console import Console
from rich.progress import track

from yunmo_megatron.hub.weights import Track


def progress_bar(description: str) -> Track:
    """On standard error, with the share of the tensors that is done and the time left."""
    return partial(track, description=description, console=Console(stderr=True))
