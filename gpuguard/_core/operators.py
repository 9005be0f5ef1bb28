"""Our own torch operators, which torch.compile and torch.export keep whole."""

from typing import Any

import torch

from .dynamo import untraced

library = torch.library.Library("gpuguard", "FRAGMENT")


def define(name: str, signature: str, run: Any, describe: Any) -> None:
    # A CUDA graph would replay the operator's kernels, and skip its Python.
    tags = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
    library.define(name + signature, **tags)
    library.impl(name, untraced(run), "CompositeExplicitAutograd")
    library.impl(name, describe, "Meta")
