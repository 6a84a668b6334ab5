# shellcheck shell=bash
# What the launchers share: reading their options, the environment, and the call of torchrun.

ranks_per_node=gpu restarts=0 train_arguments=()

fail() {
    echo "error: $1 See $0 --help." >&2
    exit 2
}

# read_options 'a|b-c' WORDS...: leading --a X and --b-c=Y set $a and $b_c. The other words are for `yunmo train`.
read_options() {
    local known=$1 name
    shift
    if [[ $# == 0 || $1 == --help || $1 == -h ]]; then
        sed -n '2,/^[^#]/s/^# \?//p' "$0"
        exit $(($# ? 0 : 2))
    fi
    while [[ ${1:-} =~ ^--($known)(=(.*))?$ ]]; do
        name=${BASH_REMATCH[1]//-/_}
        if [[ -n ${BASH_REMATCH[2]} ]]; then
            printf -v "$name" %s "${BASH_REMATCH[3]}"
        else
            [[ $# -ge 2 ]] || fail "$1 needs a value."
            printf -v "$name" %s "$2"
            shift
        fi
        shift
    done
    if [[ ${1:-} == -- ]]; then shift; fi
    train_arguments=("$@")
}

start_torchrun() {
    local torchrun
    torchrun=$(command -v torchrun || echo "$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/torchrun")
    [[ -x $torchrun ]] || fail "torchrun is not on PATH. Activate the environment that has yunmo."
    if [[ $ranks_per_node == gpu ]] && ! nvidia-smi -L >/dev/null 2>&1; then
        fail "nvidia-smi finds no GPU. Give --ranks-per-node."
    fi
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    # A collective that fails or times out ends its rank, which lets torchrun restart the job.
    export TORCH_NCCL_ASYNC_ERROR_HANDLING=${TORCH_NCCL_ASYNC_ERROR_HANDLING:-1}
    exec "$torchrun" --nproc-per-node "$ranks_per_node" --max-restarts "$restarts" "$@" \
        -m -- yunmo_megatron train "${train_arguments[@]}"
}
