"""Two steps on a grid, and how far they end from one rank's."""

import functools
import tempfile

from tests.compare import relative_error
from tests.runs import SMALL, tensors, train

MORE_HEADS = "--num-attention-heads 8 --linear-num-key-heads 8 --linear-num-value-heads 8"
MUON = "--patch muonclip --set muonclip.qk_clip_tau=0.5"
PACKED = "--dataloader-inter-document-masking --eod-mask-loss"
# Adam divides the rounding of a small gradient by its epsilon, under any layout. docs/tp-2d.md has the figures.
STEPS = f"{SMALL} --finetune --lr-warmup-iters 0 --adam-eps 1e-3"


def grid(x, y):
    return f"--tp-2d --tp-x {x} --tp-y {y}"


def first_steps(arguments, start, steps, world=1):
    """The figures of each step, the weights, and the optimizer's first moments, which are sums of the gradients."""
    with tempfile.TemporaryDirectory() as folder:
        run = train(f"{STEPS} --train-iters {steps} {arguments} --load {start} --save {folder}", world)
        stored = tensors(folder)
    assert len(run.records) == steps and run.records[0].get("clipped_heads", 1) > 0
    kept = {
        key: value
        for key, value in stored.items()
        if not key.startswith("optimizer.") or key.split(".")[2] in ("exp_avg", "momentum_buffer")
    }
    figures = ("loss", "grad_norm", *(("max_logit", "clipped_heads") if MUON in arguments else ()))
    example = next(iter(kept.values())).double()
    return kept | {f"{key} {own['step']}": example.new_tensor(own[key]) for own in run.records for key in figures}


_on_one_rank = functools.lru_cache(maxsize=8)(first_steps)


def errors(arguments, start, layout, world, steps=2):
    expected, actual = _on_one_rank(arguments, start, steps), first_steps(f"{arguments} {layout}", start, steps, world)
    assert actual.keys() == expected.keys()
    return {key: relative_error(actual[key], expected[key]) for key in expected}
