"""Two steps on a grid, and how far they end from one rank's."""

import functools
import tempfile

from tests.compare import relative_error
from tests.runs import SMALL, tensors, train

MORE_HEADS = "--num-attention-heads 8 --linear-num-key-heads 8 --linear-num-value-heads 8"
MUON = "--patch muonclip --set muonclip.qk_clip_tau=0.5"
PACKED = "--dataloader-inter-document-masking --eod-mask-loss"
# Adam divides the rounding of a small gradient by its epsilon, under any layout. docs/tp-2d.md has the figures.
STEPS = f"{SMALL} --finetune --train-iters 2 --lr-warmup-iters 0 --adam-eps 1e-3"


def grid(x, y):
    return f"--tp-2d --tp-x {x} --tp-y {y}"


def two_steps(arguments, start, world=1, steps=STEPS):
    """The figures of each step, the weights, and the optimizer's first moments, which are sums of the gradients."""
    with tempfile.TemporaryDirectory() as folder:
        run, stored = train(f"{steps} {arguments} --load {start} --save {folder}", world), tensors(folder)
    assert len(run.records) == 2 and run.records[0].get("clipped_heads", 1) > 0
    kept = {
        key: value
        for key, value in stored.items()
        if not key.startswith("optimizer.") or key.split(".")[2] in ("exp_avg", "momentum_buffer")
    }
    figures = ("loss", "grad_norm", *(("max_logit", "clipped_heads") if MUON in arguments else ()))
    example = next(iter(kept.values())).double()
    return kept | {f"{key} {own['step']}": example.new_tensor(own[key]) for own in run.records for key in figures}


_on_one_rank = functools.lru_cache(maxsize=8)(two_steps)


def errors(arguments, start, layout, world, steps=STEPS):
    expected, actual = _on_one_rank(arguments, start, 1, steps), two_steps(f"{arguments} {layout}", start, world, steps)
    assert actual.keys() == expected.keys()
    return {key: relative_error(actual[key], expected[key]) for key in expected}
