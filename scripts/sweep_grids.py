"""Train on grids of tensor-parallel ranks, and compare losses, gradients and updated weights with one rank's.

Each of the tiny recipes runs at 2 x 2, 1 x 2, 2 x 1, and 2 x 2 with CP=2, with Adam and with MuonClip, packed and not:
two steps in fp32 from one checkpoint. The gradients are read from the optimizer's moments, which start fresh
unless `--resume` is given. The hybrids also run with plain TP=4, for comparison. Run it from a checkout.
"""

import functools
import itertools
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.conftest import cut_text
from tests.runs import CP, SMALL, TP, train
from tests.tp2d.runs import MORE_HEADS, MUON, PACKED, errors, grid

MODELS = ["--recipe tiny-dense", *(f"--recipe {name} {MORE_HEADS}" for name in ("tiny", "tiny-moe"))]
FLAT = f"{TP} 4 --sequence-parallel"
LAYOUTS = {grid(2, 2): 4, grid(1, 2): 2, grid(2, 1): 2, f"{grid(2, 2)} {CP} 2": 8, FLAT: 4}
RESUMED = f"{SMALL} --train-iters 12 --lr-decay-style constant --init-method-std 0.08 --allow-change all"
TOLERANCE = 1e-5


def main(folder: Path, epsilon: float, resume: bool, only: str) -> None:
    @functools.cache
    def start(flags: str) -> Path:
        saved = Path(tempfile.mkdtemp(dir=folder))
        train(f"{flags} --init-method-std 0.08 --save {saved}")
        return saved

    data, of_grids = cut_text(folder, [1, 2, 5, 20, 45, 70, 150]), list[float]()
    for model, optimizer, packing, layout in itertools.product(MODELS, ("", MUON), ("", PACKED), LAYOUTS):
        case = (
            f"{model.split()[1]}, {'MuonClip' if optimizer else 'Adam'}, {'packed' if packing else 'plain'}, {layout}"
        )
        if only not in case or (layout == FLAT and model == MODELS[0]):
            continue
        flags = f"{model} {optimizer} --adam-eps {epsilon} --data-path {data} {packing}"
        if resume:
            unclipped = "--set muonclip.qk_clip_tau=100" * bool(optimizer)  # so that the compared steps have to clip
            saved = start(f"{flags} {RESUMED} {unclipped} --exit-interval 10")
            found = errors(flags, saved, layout, LAYOUTS[layout], RESUMED)
        else:
            found = errors(flags, start(f"{model} {SMALL} --train-iters 3"), layout, LAYOUTS[layout])
        name = max(found, key=lambda key: (found[key] != found[key], found[key]))
        print(f"{found[name]:.1e}  {case}: {name}", flush=True)
        of_grids += [found[name]] * (layout != FLAT)
    if not of_grids:
        sys.exit(f"No grid's case has the words '{only}'.")
    if beyond := sum(not error <= TOLERANCE for error in of_grids):
        sys.exit(f"{beyond} of {len(of_grids)} grids are further than {TOLERANCE} from one rank.")
    print(f"The largest relative error of any loss, gradient or weight on a grid is {max(of_grids):.1e}.")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--adam-eps", type=float, default=1e-3, help="smaller ones amplify rounding (%(default)s)")
    parser.add_argument("--resume", action="store_true", help="load the optimizer's state too, after ten steps")
    parser.add_argument("--only", default="", metavar="WORDS", help="the cases that have them, as 'tiny, Adam, plain'")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), args.adam_eps, args.resume, args.only)
