"""A copy of a captured graph, for the case that Inductor fails on it."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx


class Snapshot:
    """A graph as it was before Inductor began to change it. Parameters and modules are shared, not copied."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = copy.deepcopy(module.graph)
        self.meta = dict(module.meta)
        self.attributes: dict[str, Any] = {}
        for node in self.graph.nodes:
            if node.op in ("get_attr", "call_module") and node.target not in self.attributes:
                value = operator.attrgetter(node.target)(module)
                self.attributes[node.target] = Snapshot(value) if isinstance(value, fx.GraphModule) else value

    def restore(self, adjust: Callable[[fx.Node], None]) -> fx.GraphModule:
        for node in self.graph.nodes:
            adjust(node)
        attributes = {
            name: value.restore(adjust) if isinstance(value, Snapshot) else value
            for name, value in self.attributes.items()
        }
        module = fx.GraphModule(attributes, self.graph)
        module.meta.update(self.meta)
        return module

    def uses(self, names: Sequence[str]) -> bool:
        if any(name in str(node.target) for node in self.graph.nodes if node.op == "call_function" for name in names):
            return True
        return any(value.uses(names) for value in self.attributes.values() if isinstance(value, Snapshot))
