"""Patches that each plant one fault."""

from itertools import count

import torch

from yunmo_megatron import Patch
from yunmo_patches import KDA
from yunmo_patches.fused_ops.weight_gradients import fused_weight_gradients

LAYER = "megatron.core.transformer.transformer_layer:_TransformerLayer"
OPTIMIZER = "megatron.core.optimizer.optimizer:FP32Optimizer"

fusing = Patch("fusing", "No fault: adds weight gradients straight to the buffer, as `fused-ops` does on a GPU")
fusing.setup(fused_weight_gradients)

no_all_reduce = Patch("no-all-reduce", "The second layer keeps its own rank's partial sums")


@no_all_reduce.wrap(f"{LAYER}.forward")
def note_the_layer(original, settings, self, *args, **kwargs):
    settings.state["skips"] = self.layer_number == 2
    result = original(self, *args, **kwargs)
    settings.state["skips"] = False
    return result


@no_all_reduce.wrap("megatron.core.tensor_parallel.mappings:reduce_from_tensor_model_parallel_region")
def skip_the_sum(original, settings, input_, *args, **kwargs):
    return input_ if settings.state.get("skips") else original(input_, *args, **kwargs)


shifted_rotary = Patch("shifted-rotary", "The second context-parallel rank takes each rotary row from one place on")


@shifted_rotary.wrap("megatron.core.models.common.embeddings.rotary_pos_embedding:RotaryEmbedding.forward")
def shift_rows(original, settings, self, *args, **kwargs):
    return original(self, *args, **kwargs).roll(self.cp_group.rank(), 0)


# It and `coarse_logits` declare what the plain model's own patches do, and must still be left out of that.
leaking_state = Patch(
    "leaking-state", "The second KDA layer carries its state into the next document", provides=["packed-documents"]
)


@leaking_state.wrap(f"{KDA}.forward")
def forget_the_edges(original, settings, self, *args, **kwargs):
    return original(self, *args, **kwargs | ({"packed_seq_params": None} if self.layer_number == 3 else {}))


def scaled_gradient(factor, first_step=1):
    patch = Patch("scaled-gradient", "Scales the gradient of one weight of the second layer")

    @patch.after(f"{LAYER}.__init__")
    def scale(layer, settings):
        micro_batches = count()

        def scaled(gradient):  # a step of these tests has two
            return gradient * factor if next(micro_batches) // 2 + 1 >= first_step else gradient

        if layer.layer_number == 2:
            layer.pre_mlp_layernorm.weight.register_hook(scaled)

    @patch.after(f"{LAYER}.__init__")
    def do_no_harm(layer, settings):
        pass

    return patch


stuck_weight = Patch("stuck-weight", "A norm of the first layer is never updated")


@stuck_weight.after(f"{LAYER}.__init__")
def choose_the_weight(layer, settings):
    settings.state.setdefault("weight", layer.input_layernorm.weight)


@stuck_weight.wrap(f"{OPTIMIZER}.step_with_ready_grads")
def put_it_back(original, settings, self):
    before = settings.state["weight"].detach().clone()
    result = original(self)
    settings.state["weight"].data.copy_(before)
    return result


stale_weights = Patch("stale-weights", "The distributed optimizer never gathers the other ranks' updates")


@stale_weights.wrap("megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_param_sync")
def gather_nothing(original, settings, self, *args, **kwargs):
    pass


wrong_experts = Patch("wrong-experts", "Routers choose by the negated logits")


@wrong_experts.wrap("megatron.core.transformer.moe.router:TopKRouter.routing")
def negate(original, settings, self, logits, *args, **kwargs):
    return original(self, -logits, *args, **kwargs)


same_samples = Patch("same-samples", "All data-parallel ranks read the first one's samples")


@same_samples.before(
    "megatron.training.datasets.data_samplers:MegatronPretrainingSampler.__init__", "data_parallel_rank"
)
def as_rank_zero(arguments, settings):
    arguments["data_parallel_rank"] = 0


coarse_logits = Patch("coarse-logits", "An fp32 model's last hidden state passes through bf16", device="cpu")


@coarse_logits.wrap("megatron.core.transformer.transformer_block:TransformerBlock.forward")
def round_to_bf16(original, settings, self, *args, **kwargs):
    return original(self, *args, **kwargs).to(torch.bfloat16).float()


no_norm = Patch("no-norm", "The gradient norm is 0, so nothing would ever be clipped")


@no_norm.after("megatron.core.optimizer.clip_grads:get_grad_norm_fp32")
def make_it_zero(norm, settings):
    return 0 * norm


lost_weight = Patch("lost-weight", "The second layer lacks a norm")


@lost_weight.after(f"{LAYER}.__init__")
def drop_the_norm(layer, settings):
    if layer.layer_number == 2:
        layer.pre_mlp_layernorm = torch.nn.Identity()


no_experts = Patch("no-experts", "A layer of experts calls neither them nor its router")


@no_experts.wrap("megatron.core.transformer.moe.moe_layer:MoELayer.forward")
def pass_through(original, settings, self, hidden_states, *args, **kwargs):
    return hidden_states, None


own_dropout = Patch("own-dropout", "Sets dropout, whatever the flags say")


@own_dropout.after(f"{LAYER}.__init__")
def set_dropout(layer, settings):
    layer.config.hidden_dropout = 0.1
