"""What the launcher itself adds to Megatron, declared as patches so that it is checked like any other."""

from yunmo_megatron.training.hooks import callbacks, indices, loading, saving

PATCHES = callbacks.patch, indices.patch, loading.patch, saving.patch
