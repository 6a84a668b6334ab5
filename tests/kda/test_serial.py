import inspect
import random
from itertools import accumulate

import pytest
import torch

from tests import oracles
from tests.compare import assert_close, random_lengths, with_gradients
from tests.kda.cases import IN_KERNEL, call, kernel_inputs, oracle
from yunmo_megatron.kda import chunk_kda, reference_chunk_kda, serial_chunk_kda
from yunmo_megatron.kda.arguments import by_name


def edges(lengths):
    return torch.tensor([0, *accumulate(lengths)])


@pytest.mark.parametrize("kernel", [reference_chunk_kda, serial_chunk_kda])
def test_a_batch_with_states_and_every_gradient(kernel):
    tensors, options = kernel_inputs(2, 150), {"segment_size": 64} if kernel is serial_chunk_kda else {}
    assert_close(with_gradients(call(kernel, **options), *tensors), with_gradients(oracle(), *tensors), 1e-5)


@pytest.mark.parametrize(
    "lengths", [[64, 64], [129, 1, 2], [1, 0, 130, 0], *(random_lengths(random.Random(s), 300) for s in range(5))]
)
def test_packed_documents_whose_edges_fall_anywhere(lengths):
    tensors = kernel_inputs(1, sum(lengths), states=len(lengths))
    actual = with_gradients(call(serial_chunk_kda, segment_size=64, cu_seqlens=edges(lengths)), *tensors)
    assert_close(actual, with_gradients(oracle(lengths), *tensors), 1e-5)


def test_the_reference_is_flas_own_naive_form():
    from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
    from fla.ops.kda.naive import naive_recurrent_kda

    for gate, options in ((naive_kda_gate, {}), (naive_kda_lowerbound_gate, {"lower_bound": -5.0})):

        def naive(q, k, v, g, beta, A_log, dt_bias, initial, gate=gate):
            unit = oracles.unit
            return naive_recurrent_kda(
                unit(q), unit(k), v, gate(g, A_log, dt_bias), 2 * beta.sigmoid(), None, initial, True
            )

        tensors = kernel_inputs(2, 100)
        actual = with_gradients(call(serial_chunk_kda, segment_size=64, allow_neg_eigval=True, **options), *tensors)
        assert_close(actual, with_gradients(naive, *tensors), 1e-5)


def test_value_first_states_grouped_values_and_no_in_kernel_options():
    q, k, v, g, beta, *_ = kernel_inputs(1, 140, heads=4)
    tensors = (
        oracles.unit(q[:, :, :2]),
        oracles.unit(k[:, :, :2]),
        v[..., :5],
        -g.abs() * 20,
        beta.sigmoid(),
        torch.randn(1, 4, 5, 8),
    )

    def expected(q, k, v, g, beta, initial):
        q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
        out, final = oracles.delta_rule(*(x.double() for x in (q, k, v, g, beta, initial.mT)))
        return out, final.mT

    def actual(*x):
        return serial_chunk_kda(*x[:5], None, x[5], True, state_v_first=True, segment_size=64)

    assert_close(with_gradients(actual, *tensors), with_gradients(expected, *tensors), 1e-4)


def test_only_the_inputs_are_kept_for_the_backward_pass():
    q, k, v, g, beta, A_log, dt_bias, _ = (x.requires_grad_() for x in kernel_inputs(1, 512))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, final = serial_chunk_kda(q, k, v, g, beta, A_log=A_log, dt_bias=dt_bias, segment_size=64, **IN_KERNEL)
    assert final is None and list(map(id, saved)) == list(map(id, (q, k, v, g, beta)))
    first = torch.autograd.grad(out.sum(), v, retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(out.sum(), v)[0])


def test_2048_documents_at_32_heads_equal_each_alone():
    q, k, v, g, beta, *_ = kernel_inputs(1, 4096, heads=32, width=2)
    tensors = oracles.unit(q), oracles.unit(k), v, -g.abs(), beta.sigmoid()
    actual = with_gradients(lambda *x: serial_chunk_kda(*x, cu_seqlens=edges([2] * 2048), segment_size=256), *tensors)

    def as_a_batch(*x):
        return oracles.delta_rule(*(t.double().view(2048, 2, *t.shape[2:]) for t in x))[0].view(v.shape)

    assert_close(actual, with_gradients(as_a_batch, *tensors), 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_size": 100}, ValueError, "multiple of 64"),
        ({"segment_size": 0}, ValueError, "positive"),
        ({"chunk_size": 16}, ValueError, "32 or 64"),
        ({"cp_context": object()}, ValueError, "cp_context"),
        ({"return_intermediate_states": True}, ValueError, "return_intermediate_states"),
        ({"use_graph": True}, ValueError, "use_graph"),
        ({"disable_recompute": True}, ValueError, "disable_recompute"),
        ({"head_first": True}, TypeError, "head_first"),
        ({"cu_seqlens": edges([4, 4]), "allow_packed_documents": False}, ValueError, "allow_packed_documents"),
        ({"cu_seqlens": edges([4, 3])}, ValueError, "8 tokens"),
        ({"initial_state": torch.zeros(2, 2, 8, 8)}, ValueError, "initial_state"),
    ],
)
def test_what_it_cannot_honour_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        serial_chunk_kda(*kernel_inputs(1, 8)[:5], **options)


def test_chunk_kda_reads_each_of_flas_arguments_as_fla_does_or_refuses_it():
    from fla.ops.kda import chunk_kda as flas

    tensors, bounds = kernel_inputs(1, 8)[:5], edges([4, 4])
    parameters = [p for p in inspect.signature(flas).parameters.values() if p.default is not p.empty]
    given = {"output_final_state": True, "cu_seqlens": bounds, "state_v_first": True}
    expected = reference_chunk_kda(*tensors, **given)

    def in_order(**options):
        return [options.get(parameter.name, parameter.default) for parameter in parameters]

    assert_close(chunk_kda(*tensors, *in_order(**given)), expected, 1e-6)
    assert_close(chunk_kda(*tensors, None, None, True, cu_seqlens=bounds, transpose_state_layout=True), expected, 1e-6)
    whole = serial_chunk_kda(*tensors, cu_seqlens_cpu=bounds, official_forward_serial_backward=False)
    assert_close(whole[0], expected[0], 1e-6)
    with pytest.raises(ValueError, match="cp_context"):
        chunk_kda(*tensors, *in_order(cp_context=object()))
    with pytest.raises(ValueError, match="pass both"):
        chunk_kda(*tensors, cu_seqlens_cpu=bounds)
    with pytest.raises(TypeError, match="chunk_kda got an unexpected argument 'cu_seqlen'"):
        by_name(tuple(tensors), {"cu_seqlen": bounds})
