#!/usr/bin/env bash
# Run `yunmo train` under torchrun as one of several nodes. Give every node the same command.
#
#   launch_multinode.sh --nodes N --rendezvous HOST:PORT [OPTIONS] [--] TRAIN_ARGUMENTS...
#
#   --nodes N              the number of nodes
#   --rendezvous HOST:PORT one of the nodes, and a free port on it
#   --ranks-per-node N     default: one for each GPU
#   --restarts N           how often this node starts its ranks again after a failure (default 3)
#   --job-id NAME          the same on all nodes (default yunmo)
#   --address HOST         how the others reach this node, if not by its host name; spelled as in --rendezvous
set -euo pipefail
# shellcheck source=scripts/launch_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/launch_common.sh"

nodes='' rendezvous='' restarts=3 job_id=yunmo address=''
read_options 'nodes|rendezvous|ranks-per-node|restarts|job-id|address' "$@"
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "--nodes must give the number of nodes."
[[ $rendezvous =~ ^.+:[0-9]+$ ]] || fail "--rendezvous must be HOST:PORT, the same on all nodes."

placement=()
if [[ -n $address ]]; then
    # torchrun would look for the rendezvous host under the host name alone.
    if [[ $address == "${rendezvous%:*}" ]]; then hosts=1; else hosts=0; fi
    placement=(--local-addr "$address" --rdzv-conf "is_host=$hosts")
fi
# With the agent's own store, ranks that restart would find the addresses of those that died.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=${TORCH_DISABLE_SHARE_RDZV_TCP_STORE:-1}
start_torchrun --nnodes "$nodes" --rdzv-backend c10d --rdzv-endpoint "$rendezvous" --rdzv-id "$job_id" "${placement[@]}"
