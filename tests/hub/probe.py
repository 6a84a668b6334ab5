"""Logits out of a real training run."""

import torch
import torch.distributed as dist

from yunmo_megatron.sequence.zigzag import zigzag_order


def record_first_batch(folder):
    """As a rank's `prepare`: saves the whole tokens, labels and logits of the first micro-batch."""
    from megatron.core import parallel_state
    from megatron.core.models.common.language_module.language_module import LanguageModule

    def gathered(tensor, group, dim):
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        dist.all_gather(parts, tensor.contiguous(), group)
        return torch.cat(parts, dim)

    def before(model, args, kwargs):
        if isinstance(model, LanguageModule) and not vars(model).setdefault("probed", False):
            model.probed, context = True, parallel_state.get_context_parallel_group()
            with torch.no_grad():
                logits = gathered(model.forward(*args), parallel_state.get_tensor_model_parallel_group(), 2)
            whole = [gathered(tensor, context, 1) for tensor in (args[0], kwargs["labels"], logits)]
            if context.size() > 1:
                order = zigzag_order(whole[0].shape[1], context.size(), logits.device)[1]
                whole = [tensor[:, order] for tensor in whole]
            if dist.get_rank() == 0:
                torch.save(whole, folder / "batch.pt")

    stock = LanguageModule.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        self.register_forward_pre_hook(before, with_kwargs=True)

    LanguageModule.__init__ = init
