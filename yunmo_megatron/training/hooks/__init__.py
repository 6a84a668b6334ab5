"""What the launcher itself adds to Megatron, declared as patches so that it is checked like any other."""

from yunmo_megatron.training.hooks import batch_schedule, callbacks, indices, loading, position, saving

PATCHES = callbacks.patch, batch_schedule.patch, indices.patch, loading.patch, position.patch, saving.patch
