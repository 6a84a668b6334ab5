"""Train on grids of tensor-parallel ranks, and compare losses, gradients and updated weights with one rank's.

Each of the tiny recipes runs at 2 x 2, 1 x 2, 2 x 1, and 2 x 2 with CP=2, with Adam and with MuonClip, packed and not:
two steps in fp32 from one checkpoint, with an epsilon of 1e-3 for Adam. The gradients are read from the optimizer's
moments. Run it from a checkout.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.conftest import cut_text
from tests.runs import CP, SMALL, train
from tests.tp2d.runs import MORE_HEADS, MUON, PACKED, errors, grid

MODELS = ["--recipe tiny-dense", *(f"--recipe {name} {MORE_HEADS}" for name in ("tiny", "tiny-moe"))]
LAYOUTS = {grid(2, 2): 4, grid(1, 2): 2, grid(2, 1): 2, f"{grid(2, 2)} {CP} 2": 8}
TOLERANCE = 1e-5


def main(folder: Path) -> None:
    @functools.cache
    def start(model: str) -> Path:
        saved = folder / f"start-{MODELS.index(model)}"
        train(f"{model} {SMALL} --train-iters 3 --init-method-std 0.08 --save {saved}")
        return saved

    data, largest = cut_text(folder, [1, 2, 5, 20, 45, 70, 150]), 0.0
    for model, optimizer, packing, layout in itertools.product(MODELS, ("", MUON), ("", PACKED), LAYOUTS):
        found = errors(f"{model} {optimizer} --data-path {data} {packing}", start(model), layout, LAYOUTS[layout])
        name = max(found, key=lambda key: (found[key] != found[key], found[key]))
        case = (
            f"{model.split()[1]}, {'MuonClip' if optimizer else 'Adam'}, {'packed' if packing else 'plain'}, {layout}"
        )
        print(f"{found[name]:.1e}  {case}: {name}", flush=True)
        if not found[name] <= TOLERANCE:
            sys.exit(f"That is more than {TOLERANCE}.")
        largest = max(largest, found[name])
    print(f"The largest relative error of any loss, gradient or weight is {largest:.1e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
