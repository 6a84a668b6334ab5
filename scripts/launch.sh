#!/usr/bin/env bash
# Run `yunmo train` under torchrun on this node.
#
#   launch.sh [--ranks-per-node N] [--restarts N] [--] TRAIN_ARGUMENTS...
#
#   --ranks-per-node N   default: one for each GPU
#   --restarts N         how often torchrun starts the ranks again after a failure (default 0)
set -euo pipefail
# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch_common.sh"

read_options 'ranks-per-node|restarts' "$@"
start_torchrun --standalone --local-addr 127.0.0.1
