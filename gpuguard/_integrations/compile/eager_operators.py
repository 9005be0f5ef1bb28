"""The operators whose eager form may mean something else than Inductor's code for them.

An ordinary operator is defined by its eager kernel. A higher-order one, or one of Inductor's own, is defined by what
Inductor makes of it, and its eager form may be a mere placeholder. So only those that are named here run eagerly.
"""

import sys

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten

from gpuguard._core.ladder import CannotApply

from .snapshot import Snapshot

ATTENTION = ("flex_attention", "flex_attention_backward")  # `eager_flex` stands in for these
# These call their subgraphs as they are, or `eager_regions` does so in their place.
_CALLING = {
    *("tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd_function_apply", "register_hook"),
    *("cond", "invoke_subgraph", "invoke_quant", "foreach_map", "hints_wrapper"),
    *("wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled", "dynamo_bypassing_wrapper"),
}
# These trace their subgraphs anew for a backward pass.
_TRACING = {"while_loop", "while_loop_stack_output", "scan", "associative_scan", "map", "map_impl", "switch"}
# Inductor, too, calls the function, operator or Triton kernel that these hold.
_HOLDING_A_CALL = {
    *("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional", "trace_wrapped", "flat_apply", "print"),
    *("auto_functionalized", "auto_functionalized_v2", "with_effects", "call_torchbind", "custom_function_call"),
    *("run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state", "invoke_leaf_function"),
}
# These are plain arithmetic or bookkeeping, with a whole eager kernel.
_COMPUTING = {
    *("out_dtype", "fma", "prepare_softmax_online", "inductor_force_stride_order", "_unsafe_index_put_"),
    *("_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices"),
    *("_low_memory_max_pool2d_with_offsets", "_low_memory_max_pool2d_offsets_to_indices"),
    *("accumulate_grad_", "resize_storage_bytes_"),
}
_SAME = _CALLING | _TRACING | _HOLDING_A_CALL | _COMPUTING
_INDUCTORS_NAMESPACES = ("inductor", "inductor_prims", "rngprims")
_SEEDED = ("inductor_rand", "inductor_seed", "inductor_lookup_seed", "philox_rand")


def check(snapshot: Snapshot, *, may_attend: bool = True) -> None:
    """`may_attend`: nothing will trace this graph again, which `eager_flex` would not survive."""
    for node in snapshot.graph.nodes:
        name = _name_if_special(node.target) if node.op == "call_function" else None
        if name and name.startswith(_SEEDED):
            raise CannotApply("it draws random numbers from Inductor's seeds, which only Inductor's kernels can")
        if name in ATTENTION and may_attend:
            _check_attention(snapshot, node, is_backward=name != "flex_attention")
        elif name and name not in _SAME:
            raise CannotApply(f"the eager form of its operator {name} is not known to give what Inductor's code gives")
        if node.op in ("get_attr", "call_module") and isinstance(
            subgraph := snapshot.attributes[node.target], Snapshot
        ):
            users = {_name_if_special(user.target) for user in node.users} if node.op == "get_attr" else set()
            check(subgraph, may_attend=may_attend and users <= _CALLING)


def _check_attention(snapshot: Snapshot, node: fx.Node, *, is_backward: bool) -> None:
    if not all(map(_is_plain_tensor, node.args[:3])):
        raise CannotApply("its flex_attention takes a nested tensor, or another subclass")
    if is_backward:
        joint = snapshot.attributes.get(getattr(node.args[8], "target", ""))
        if not joint or any(tree_flatten(list(joint.graph.nodes)[-1].args)[0][1:]):
            raise CannotApply("its flex_attention_backward also differentiates tensors that score_mod captures")


def _name_if_special(target: object) -> str | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return str(target.name())
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None
    packet = target.overloadpacket if isinstance(target, torch._ops.OpOverload) else target
    namespace, _, name = str(packet).rpartition(".")
    primitives = vars(sys.modules.get("torch._inductor.inductor_prims", sys)).values() if namespace == "prims" else ()
    is_inductors = any(getattr(each, "_overloadpacket", None) is packet for each in primitives)
    return name if is_inductors or namespace in _INDUCTORS_NAMESPACES else None


def _is_plain_tensor(node: object) -> bool:
    """Dynamo keeps a subclass with a `__torch_dispatch__` in its examples, and makes any other a fake tensor."""
    example = node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else None
    return isinstance(example, Tensor) and not hasattr(example, "__tensor_flatten__")
