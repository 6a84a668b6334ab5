"""What the launcher itself adds to Megatron, declared as patches so that it is checked like any other."""

from yunmo_megatron.training.hooks import (
    background,
    bad_steps,
    batch_schedule,
    callbacks,
    evaluating,
    extent,
    indices,
    loading,
    position,
    routing,
    saving,
    validation_data,
)

PATCHES = (
    background.patch,
    bad_steps.patch,
    batch_schedule.patch,
    callbacks.patch,
    evaluating.patch,
    extent.patch,
    indices.patch,
    loading.patch,
    position.patch,
    routing.patch,
    saving.patch,
    validation_data.patch,
)
