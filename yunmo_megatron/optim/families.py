"""The table of model families: which logical matrices each stored weight holds, and along which axis.

A rule applies to the weights of a given name in modules of a given class. The name is that of a linear layer, such as
`qkv_proj`, or of a parameter that the module holds itself. Later rules take precedence.
"""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from yunmo_megatron.optim.matrices import Matrices, Section

type Module = Any
"""The module that owns a weight. The families' modules have no common interface."""
type Describe = Callable[[Module, Sequence[int]], Matrices | None]


class Rule(NamedTuple):
    classes: tuple[str, ...]
    names: tuple[str, ...]
    describe: Describe
    built_in: bool = False


RULES: list[Rule] = []


def register_weight(classes: str, names: str, describe: Describe) -> None:
    """Add a rule to the table. It takes precedence over the built-in ones, for optimizers that are built afterwards.

    Args:
        classes: Names of module classes, separated by spaces. They may have `*` wildcards, and match subclasses too.
        names: Names of linear layers or of parameters in such a module, likewise.
        describe: Takes the module and the weight's whole shape. Returns its `Matrices`, or None for AdamW.
            It may raise `ValueError` with the reason why it cannot tell.
    """
    RULES.append(Rule(tuple(classes.split()), tuple(names.split()), describe))


def rule_for(module: nn.Module, name: str) -> Rule | None:
    """The rule for the linear layer or parameter `name` of `module`, if the table has one."""
    classes = [base.__name__ for base in type(module).__mro__]
    for rule in reversed(RULES):
        if any(fnmatchcase(name, pattern) for pattern in rule.names) and any(
            fnmatchcase(own, pattern) for own in classes for pattern in rule.classes
        ):
            return rule
    return None


def _head_size(module: Module) -> int:
    """0 if the module does not say."""
    names = "head_dim", "qk_head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "head_k_dim"
    return next((size for name in names if isinstance(size := getattr(module, name, None), int)), 0)


def _heads(name: str) -> Callable[[Module, Sequence[int]], Matrices]:
    def describe(module: Module, shape: Sequence[int]) -> Matrices:
        if len(shape) != 2:
            raise ValueError("it is no matrix")
        size = (getattr(module, "v_head_dim", 0) if name == "value" else 0) or _head_size(module)
        return Matrices(Section(name, size, size) if size and shape[0] % size == 0 else Section(name, shape[0]))

    return describe


def _query(module: Module, shape: Sequence[int]) -> Matrices:
    output, size = getattr(module, "o_proj", None), _head_size(module)
    if size and not hasattr(module, "v_head_dim") and shape[0] == 2 * getattr(output, "in_features", 0):
        raise ValueError("it is twice as wide as the attention's output, so it may hold a gate")
    return _heads("query")(module, shape)


def _widening(module: Module, shape: Sequence[int]) -> Matrices:
    for following in (getattr(module, name) for name in _NARROWING.split() if hasattr(module, name)):
        if hasattr(following, "in_features"):
            doubled = shape[0] == 2 * following.in_features
        else:  # a stack of experts, or GPT-2's layer: either may be transposed
            weight = getattr(following, "weight", following)
            doubled = isinstance(weight, Tensor) and math.prod(shape) == 2 * weight.numel()
        if doubled:
            raise ValueError("it is twice as wide as the next layer's input, so it may hold a gate")
    return Matrices()


def _output(module: Module, shape: Sequence[int]) -> Matrices:
    if len(shape) != 2:
        raise ValueError("it may hold heads, and not a stack of matrices")
    return Matrices()


def _adapter(module: Module, shape: Sequence[int]) -> Matrices:
    if getattr(module, "num_experts", 1) > 1:
        raise ValueError("it holds the adapters of all experts")
    return Matrices()


def _experts_in_turn(module: Module, shape: Sequence[int]) -> Matrices:
    return _in_turn("expert " * module.moe_num_experts, shape[0] // module.moe_num_experts)


def _in_turn(names: str, size: int, head_size: int = 0, transposed: bool = False) -> Matrices:
    return Matrices(*(Section(name, size, head_size) for name in names.split()), transposed=transposed)


def _qkv(queries: int, keys: int, head_size: int) -> Matrices:
    """`queries` outputs, then `keys` outputs each of keys and values."""
    sizes = {"query": queries, "key": keys, "value": keys}
    return Matrices(*(Section(name, size, head_size) for name, size in sizes.items()))


def _thirds(module: Module, shape: Sequence[int]) -> Matrices:
    return _in_turn("query key value", shape[0] // 3, _head_size(module))


def _by_head(module: Module, shape: Sequence[int]) -> Matrices:
    return _in_turn("query key value", _head_size(module), _head_size(module))


def _gate_and_up(module: Module, shape: Sequence[int]) -> Matrices:
    """transformers' stacks of experts say themselves how they are stored."""
    transposed = len(shape) == 3 and getattr(module, "is_transposed", False)
    size = shape[-1 if transposed else -2] // 2 if getattr(module, "is_concatenated", True) else 1
    return _in_turn("gate up", size, transposed=transposed)


def _grouped_qkv(module: Module, shape: Sequence[int]) -> Matrices:
    keys = module.config.num_key_value_heads * module.head_dim
    return _qkv(shape[0] - 2 * keys, keys, module.head_dim)


def _gpt2(module: Module, shape: Sequence[int]) -> Matrices:
    names = "key value" if module.is_cross_attention else "query key value"
    return _in_turn(names, module.embed_dim, module.head_dim, transposed=True)


def _bigcode(module: Module, shape: Sequence[int]) -> Matrices:
    if module.is_cross_attention:
        return _in_turn("key value", module.embed_dim, module.head_dim)
    return _qkv(module.embed_dim, module.kv_dim, module.head_dim) if module.multi_query else _by_head(module, shape)


def _falcon(module: Module, shape: Sequence[int]) -> Matrices:
    groups = module.num_kv_heads if module.new_decoder_architecture or module.multi_query else module.num_heads
    return _qkv(module.num_heads // groups * module.head_dim, module.head_dim, module.head_dim)


def _mla_keys_and_values(module: Module, shape: Sequence[int]) -> Matrices:
    keys, values = module.qk_nope_head_dim, module.v_head_dim
    return Matrices(Section("key", keys, keys), Section("value", values, values))


def _delta_net(module: Module, key_heads: int, *more: str) -> Matrices:
    """So many heads of queries and of keys, then their heads of values, and as many of each of `more`."""
    keys, values = key_heads * module.head_k_dim, key_heads * module.value_dim // module.num_k_heads
    return Matrices(
        *(Section(name, keys, module.head_k_dim) for name in ("query", "key")),
        Section("value", values, module.head_v_dim),
        *(Section(name, values) for name in more),
    )


def _mamba(module: Module, shape: Sequence[int]) -> Matrices:
    if not hasattr(module, "n_groups"):
        return _in_turn("x gate", module.intermediate_size)
    inner, states = module.intermediate_size, module.n_groups * module.ssm_state_size
    sizes = {"gate": inner, "x": inner, "B": states, "C": states, "dt": module.num_heads}
    return Matrices(*(Section(name, size) for name, size in sizes.items()))


def _mamba_selection(module: Module, shape: Sequence[int]) -> Matrices:
    return Matrices(Section("dt", module.time_step_rank), *(Section(name, module.ssm_state_size) for name in "BC"))


_NARROWING = "down_proj fc2 c_proj fc_out dense_4h_to_h linear2 w2"
_SINGLE = f"""{_NARROWING} o_proj out_proj out_lin wo Wo dense gate_proj w3 wi wi_0 wi_1 lin1 lin2 q_a_proj wq_a wkv_a
    kv_a_proj_with_mqa in_proj_z in_proj_a in_proj_b [abfg]_proj [fg]_[ab]_proj dt_proj output_gate q_attn"""
_MAMBA = "MambaMixer Mamba2Mixer JambaMambaMixer FalconMambaMixer BambaMixer FalconH1Mixer NemotronHMamba2Mixer \
    Zamba2MambaMixer GraniteMoeHybridMambaLayer"

for _classes, _names, _describe in (
    # Any family.
    ("*", _SINGLE, lambda m, shape: Matrices()),
    ("*", "up_proj fc1 c_fc fc_in dense_h_to_4h linear1 w1", _widening),
    ("*", "o", _output),
    ("*", "lora_A lora_B", _adapter),
    ("*", "q_proj q_b_proj wq wq_b query q q_lin", _query),
    ("*", "k_proj wk key k k_lin", _heads("key")),
    ("*", "v_proj wv value v v_lin", _heads("value")),
    ("*", "gate_up_proj", _gate_and_up),
    ("*", "kv_b_proj wkv_b", _mla_keys_and_values),
    ("*", "*bias A_log D cls_token mask_token pos_embed position_embeddings", lambda m, shape: None),
    # Queries, keys and values in one weight.
    ("Phi3Attention Phi4MultimodalAttention", "qkv_proj", _grouped_qkv),
    ("DbrxAttention", "Wqkv", lambda m, shape: _qkv(m.hidden_size, (shape[0] - m.hidden_size) // 2, m.head_dim)),
    ("MptAttention ModernBertAttention", "Wqkv", _thirds),
    ("MultiheadAttention", "in_proj_weight", _thirds),
    ("GPTNeoXAttention GPTNeoXJapaneseAttention BloomAttention PersimmonAttention", "query_key_value", _by_head),
    ("MiniMaxLightningAttention", "qkv_proj", _by_head),
    ("FalconAttention", "query_key_value", _falcon),
    ("GPT2Attention", "c_attn", _gpt2),
    ("GPTBigCodeAttention", "c_attn", _bigcode),
    ("CodeGenAttention", "qkv_proj", lambda m, shape: _in_turn("query value key", m.embed_dim // m.mp_num, m.head_dim)),
    ("Qwen3NextAttention Qwen3_5*Attention", "q_proj", lambda m, shape: _in_turn("query gate", m.head_dim, m.head_dim)),
    # Gate and up in one weight.
    ("Llama4TextExperts", "gate_up_proj", lambda m, shape: _in_turn("gate up", m.expert_dim, transposed=True)),
    ("GraniteMoe*MLP", "input_linear", _gate_and_up),
    ("GraniteMoe*MLP", "output_linear", lambda m, shape: Matrices()),
    ("ModernBertMLP", "Wi", _gate_and_up),
    # All experts in one matrix.
    ("DbrxExpertGLU", "w1 v1 w2", _experts_in_turn),
    # Recurrent and convolutional mixers.
    ("Qwen3NextGatedDeltaNet", "in_proj_qkvz", lambda m, shape: _delta_net(m, 1, "z")),
    ("Qwen3NextGatedDeltaNet", "in_proj_ba", lambda m, shape: _in_turn("b a", m.num_v_heads // m.num_k_heads)),
    ("*GatedDeltaNet", "in_proj_qkv", lambda m, shape: _delta_net(m, m.num_k_heads)),
    ("Lfm*ShortConv", "in_proj", lambda m, shape: _in_turn("B C x", shape[0] // 3)),
    (_MAMBA, "in_proj", _mamba),
    (_MAMBA, "x_proj", _mamba_selection),
):
    RULES.append(Rule(tuple(_classes.split()), tuple(_names.split()), _describe, built_in=True))
