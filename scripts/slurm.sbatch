#!/usr/bin/env bash
# Run `yunmo train` as a Slurm job that requeues itself. Submit it from the checkout, or set YUNMO_SCRIPTS.
#
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 scripts/slurm.sbatch [OPTIONS] TRAIN_ARGUMENTS...
#
#   --ranks-per-node N   default: one for each GPU
#   --restarts N         how often a node starts its ranks again before the job is requeued (default 3)
#
# Five minutes before the time limit the ranks save and exit, and the job is requeued. A job that fails is
# requeued too, until it has been restarted YUNMO_MAX_REQUEUES times (default 20) for any reason.
#SBATCH --job-name=yunmo
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

scripts=${YUNMO_SCRIPTS:-$SLURM_SUBMIT_DIR/scripts}
# shellcheck source=scripts/launch_common.sh
source "$scripts/launch_common.sh"
restarts=3
read_options 'ranks-per-node|restarts' "$@"
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# A mistake in the command would fail alike after every requeue.
if [[ -n ${SLURM_GPUS_ON_NODE:-} ]]; then
    ranks=${ranks_per_node/gpu/$SLURM_GPUS_ON_NODE}
    yunmo plan "${train_arguments[@]}" --device cuda --world-size $((SLURM_JOB_NUM_NODES * ranks))
fi

# torchrun would kill its ranks 30 s after a SIGTERM of its own. So the signal goes to the ranks alone.
out_of_time=
save_and_exit() {
    out_of_time=1
    # shellcheck disable=SC2016
    srun --overlap --ntasks-per-node 1 bash -c 'pkill -TERM -P "$(cat "${TMPDIR:-/tmp}/yunmo-$SLURM_JOB_ID.pid")"' || true
}
trap save_and_exit USR1

# shellcheck disable=SC2016
srun --kill-on-bad-exit bash -c 'echo $$ >"${TMPDIR:-/tmp}/yunmo-$SLURM_JOB_ID.pid" && exec "$@"' agent \
    "$scripts/launch_multinode.sh" --nodes "$SLURM_JOB_NUM_NODES" --job-id "$SLURM_JOB_ID" \
    --rendezvous "${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))" \
    --ranks-per-node "$ranks_per_node" --restarts "$restarts" -- "${train_arguments[@]}" &
step=$!
status=0
wait "$step" || status=$?
if [[ -n $out_of_time ]]; then # the signal cut the wait short
    wait "$step" || true
    scontrol requeue "$SLURM_JOB_ID"
elif ((status != 0 && ${SLURM_RESTART_COUNT:-0} < ${YUNMO_MAX_REQUEUES:-20})); then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
