"""A model that gpuguard runs without torch.compile must still get the compiled meaning of `flex_attention`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.dynamo import skip_frame
from gpuguard._core.patches import Patches


def patch_flex_attention(flex: ModuleType, patches: Patches) -> None:
    tensors = (flex.torch.Tensor, flex.torch.nn.Parameter)  # under any tracing the query is something else

    def guard(call_operator: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call_operator)
        @skip_frame
        def __call__(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if policy.settings.uncompiled_runs and policy.is_on() and args and type(args[0]) in tensors:
                from .eager_flex import attend

                return attend(*args, **kwargs)
            return call_operator(operator, *args, **kwargs)

        return __call__

    patches.wrap(type(flex.flex_attention_hop), "__call__", guard)
