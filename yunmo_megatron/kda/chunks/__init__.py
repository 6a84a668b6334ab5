"""Our own kernels for KDA's delta rule, in Triton, for Hopper GPUs. `yunmo_megatron.kda.chunk_kda` chooses them.

A chunk is 64 tokens of one head. With S the state before it, and queries and keys decayed as `Prepared` describes:

    error  = inverse(I + KK * beta) (v - k S)      what each token's key still fails to recall of its value
    update = beta * error
    out    = q S + QK update
    S      = decay * S + k^T update

- `within` makes QK, the inverse and the decayed queries and keys, for all chunks at once. `decay` keeps that exact.
- `scans` carries S through the chunks. Where few heads would leave the GPU idle, `plan` cuts long documents.
- `gradients` does all of the backward pass that is not serial.
- `passes` launches them, and `operator` gives them FLA's signature and a backward pass.
"""
