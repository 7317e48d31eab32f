"""Shrinks a default config, by the names of its fields."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

# Two ranks do not split the vocabulary evenly. Ids from `ORDINARY_TOKENS` on are special.
VOCABULARY, ORDINARY_TOKENS = 127, 64
WIDTH, HEADS, HEAD = 32, 4, 8

# The largest value of an integer field. The first pattern that matches its whole name applies.
SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r".*(max_position_embeddings|_positions)|n_ctx|max_seq_len|context_length": 64,
    r"model_max_length": 64,
    # Windows and chunks are shorter than the inputs.
    r".*(window|window_size|window_len|chunk_size|chunk_length)|local_attention": 4,
    r"index(er)?_(topk|budget)": 4,
    r".*(key_value|kv|key)_heads|num_query_groups": HEADS // 2,
    r"mamba_(d_head|head_?dim)": 2 * WIDTH // HEADS,
    r"mamba_d_ssm": 2 * WIDTH,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|head_size|headdim)|(.*_)?(d|dim)_head|d_kv|kv_channels": HEAD,
    r".*heads?": HEADS,
    r".*(moe|expert|shared).*_(intermediate|hidden)_size": 16,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_?ff|dim_ff|d_inner|feed_forward_size": 48,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_(size|dim))|d_model|n_embd|emb_dim": WIDTH,
    r"word_embed_proj_dim|lru_width": WIDTH,
    r".*experts_per_tok(en)?|moe_(top_?)?k": 2,
    r".*_shared_experts": 1,
    r".*_experts|zero_expert_num": 4,
    r"n_groups?|num_expert_group|.*_n_groups|o_groups": 2,
    r"topk_groups?": 1,
    r".*rank|.*(state_size|d_state)": 8,
    r".*sinkhorn_iters": 2,
    # Where the kind of layer changes.
    r"first_k_dense_replace|num_dense_layers|max_window_layers|.*_layer_offset": 1,
    r".*(_layer_period|_every_n_layers|_layer_interval)|layer_group_size": 2,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
}
_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|num_blocks|depth|layers"
_LAYER_INDICES = (
    r"(moe|mlp_only|cross_attention|index|rope_scaling)_layers|full_attn_idxs|.*_layer_ids"
)
# Some configs leave these None, and their models then fail.
_REQUIRED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts"
_TOKEN = r".*_token_(id|index)"


class Rules(NamedTuple):
    """`changes` has the special cases: by a config's class name, fields that override the rules."""

    sizes: Mapping[str, int]
    changes: Mapping[str, Mapping[str, Any]]
    # By a pattern for its name, the value of a field that is not just a size.
    values: Mapping[str, Any]


def _layers(values: dict[str, Any], depth: int) -> dict[str, Any]:
    """The fields of a stack of at least `depth` layers, with one of each kind that lists name."""
    counts = {k: v for k, v in values.items() if re.fullmatch(_DEPTH, k) and type(v) is int}
    if not counts:
        return {}
    count = counts.get("num_hidden_layers", max(counts.values()))
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple)}
    indices = {k: v for k, v in lists.items() if re.fullmatch(_LAYER_INDICES, k)}
    lists = {k: v for k, v in lists.items() if len(v) == count and k not in indices}
    firsts: dict[str, int] = {}
    for layer in range(count):
        kind = [v[layer] for v in lists.values()], [layer in v for v in indices.values()]
        firsts.setdefault(repr(kind), layer)
    others = [layer for layer in range(count) if layer not in firsts.values()]
    kept = sorted([*firsts.values(), *others][: max(depth, len(firsts))])
    return (
        {k: min(v, len(kept)) for k, v in counts.items()}
        | {k: [v[layer] for layer in kept] for k, v in lists.items()}
        | {k: [at for at, layer in enumerate(kept) if layer in v] for k, v in indices.items()}
    )


def _size(name: str, values: dict[str, Any], sizes: Mapping[str, int]) -> int | None:
    if name.endswith("key_value_heads") and values[name] == values.get("num_attention_heads"):
        name = "num_attention_heads"
    return next((v for pattern, v in sizes.items() if re.fullmatch(pattern, name)), None)


def shrink(
    default: PreTrainedConfig, rules: Rules, depth: int, tokens: dict[int, int] | None = None
) -> PreTrainedConfig:
    """A tiny config like `default`. `tokens` has the new id of each special token met so far."""
    tokens = {} if tokens is None else tokens
    kind = type(default)
    fields = {each.name: each.default for each in dataclasses.fields(kind) if each.init}
    values = {name: vars(default)[name] for name in fields if name in vars(default)}

    def token(old: Any) -> Any:
        if isinstance(old, list | tuple):
            return list(map(token, old))
        if old is None or old < 3:
            return old
        return tokens.setdefault(old, VOCABULARY - 1 - len(tokens))

    given, derived = _layers(values, depth), {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            given[name] = shrink(value, rules, depth, tokens)
        elif re.fullmatch(_TOKEN, name):
            given[name] = token(value)
        elif isinstance(value, list) and name in given and name.endswith("intermediate_size"):
            given[name] = [_size(name, values, rules.sizes)] * len(given[name])
        elif name in given:
            continue
        elif type(value) is int and (limit := _size(name, values, rules.sizes)) is not None:
            (derived if fields[name] is None else given)[name] = min(value, limit)
        elif value is None and re.fullmatch(_REQUIRED, name):
            given[name] = _size(name, values, rules.sizes)
        elif isinstance(value, int | float | str) and fields[name] not in (None, value):
            given[name] = value  # The config that holds this one has chosen it.
    changes = {k: v for each, v in rules.values.items() for k in values if re.fullmatch(each, k)}
    changes = copy.deepcopy(changes | rules.changes.get(kind.__name__, {}))
    config = kind(**given | changes)
    # A field that defaults to None usually follows from the others. Some get a constant instead.
    constants = {k: v for k, v in derived.items() if vars(config).get(k) == values[k] != v}
    return kind(**given | constants | changes) if constants else config
