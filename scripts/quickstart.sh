#!/usr/bin/env bash
# Install, then train the `tiny` hybrid under torchrun: one rank for each GPU, or two CPU ranks.
# Arguments go to `yunmo train`.
set -euo pipefail
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
"$scripts/setup_venv.sh"
export PATH="$scripts/../.venv/bin:$PATH"

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
ranks=$((gpus > 0 ? gpus : 2))
"$scripts/launch.sh" --ranks-per-node "$ranks" -- \
    --recipe tiny --patch muonclip --global-batch-size $((8 % (2 * ranks) ? 2 * ranks : 8)) "$@"
echo "Next: source .venv/bin/activate, and see docs/data-and-weights.md to train on your own text."
