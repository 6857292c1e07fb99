"""The parameters that our rules know each of JAX's primitives to have, in any supported version.

A rule declines an equation that has any other, since that might change what the equation means.
"""

from collections.abc import Mapping

from jax import lax

_WINDOW = "window_dimensions window_strides padding"
_DILATED = f"{_WINDOW} base_dilation window_dilation"
_PRODUCT = "dimension_numbers precision preferred_element_type out_sharding"
_INDEXING = "dimension_numbers unique_indices indices_are_sorted mode"
_KNOWN = {
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions sharding",
    "closed_call": "call_jaxpr",
    "concatenate": "dimension",
    "cond": "branches branches_platforms",
    "conj": "input_dtype",
    "conv_general_dilated": f"""
        {_PRODUCT} window_strides padding lhs_dilation rhs_dilation feature_group_count batch_group_count
    """,
    "convert_element_type": "new_dtype weak_type sharding",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "call_jaxpr fwd_jaxpr_thunk num_consts bwd out_trees symbolic_zeros",
    "device_put": "devices srcs copy_semantics",
    "dot_general": _PRODUCT,
    "dynamic_slice": "slice_sizes",
    "empty": "shape dtype out_sharding",
    "eval_jaxpr": "call_jaxpr jaxpr",
    "gather": f"{_INDEXING} slice_sizes fill_value out_sharding",
    "integer_pow": "y",
    "iota": "dtype shape dimension sharding",
    "jit": """
        jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh name keep_unused
        inline compiler_options_kvs
    """,
    "mul": "out_dtype",
    "pad": "padding_config",
    "polynomial": "unroll",
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), "axes out_sharding"),
    "reduce_precision": "exponent_bits mantissa_bits",
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _DILATED),
    "remat2": "jaxpr prevent_cse differentiated policy",
    "reshape": "new_sizes dimensions sharding",
    "rev": "dimensions",
    "round": "rounding_method",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
    **dict.fromkeys(
        ("scatter", "scatter-add", "scatter_add"), f"{_INDEXING} update_jaxpr update_consts out_sharding"
    ),
    "select_and_gather_add": f"select_prim {_DILATED}",
    "select_and_scatter_add": f"select_prim {_WINDOW}",
    "slice": "start_indices limit_indices strides",
    "split": "sizes axis",
    "squeeze": "dimensions",
    **dict.fromkeys(("stack", "unstack"), "axis"),
    "transpose": "permutation",
    "witness": "role",
    "while": "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
}
_NAMES = {primitive: frozenset(names.split()) for primitive, names in _KNOWN.items()}
# The parameters that a rule may ignore while they are None.
_REQUESTS = ("accuracy", "reduction_order")


def unknown(primitive: str, parameters: Mapping[str, object]) -> str | None:
    """The first of the parameters that no rule would heed. Our own primitives have none."""
    if primitive.startswith("cubek_"):
        return None
    others = (item for item in parameters.items() if item[0] not in _NAMES.get(primitive, ()))
    return next((name for name, value in others if not _is_met(primitive, name, value)), None)


def _is_met(primitive: str, name: str, value: object) -> bool:
    """Whether an unlisted parameter asks only for what our rules give anyway.

    Our `exp` is within about a last place. From jax 0.12 the derivative of `erf` asks for such a one.
    """
    is_best_exp = (primitive, name) == ("exp", "accuracy") and value is lax.AccuracyMode.HIGHEST
    return is_best_exp or (name in _REQUESTS and value is None)
