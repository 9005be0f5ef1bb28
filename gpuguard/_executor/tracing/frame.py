"""The state of a trace: which programs are running, and what their values are."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..frontend.ir import Region
from ..runtime.tape import Tape
from .batches import Subset
from .values import Value


class Regroup(Exception):
    """Asks for the batch to be traced again, as these smaller batches."""

    def __init__(self, groups: list[Tensor]) -> None:
        super().__init__()
        self.groups = groups


class Frame:
    def __init__(
        self,
        tape: Tape,
        functions: Mapping[str, Region],
        grid: tuple[int, int, int],
        programs: Tensor,
        spare_groups: int = 0,
    ) -> None:
        self.tape = tape
        self.functions = functions
        self.grid = grid
        self.programs = programs  # their positions in the flattened grid
        self.values: dict[str, Value] = {}
        self._spare_groups = spare_groups
        self._outer: Frame | None = None
        self._subset: Subset | None = None

    def __len__(self) -> int:
        return len(self.programs)

    def __getitem__(self, name: str) -> Value:
        value = self.values.get(name)
        if value is None:
            assert self._outer is not None
            value = self._outer[name]
            value = self.values[name] = value if self._subset is None else self._subset.take(self.tape, value)
        return value

    def inner(self, subset: Subset | None = None, *, elements: int | None = None) -> Frame:
        """A frame that sees this one's values: for the same programs, for a subset, or for a combiner's `elements`.

        A combiner treats each element as a program. It can refer to nothing outside itself but constants.
        """
        programs = self.programs if subset is None else self.programs[subset.positions]
        if elements is not None:
            programs = programs[:1].expand(elements)
        frame = Frame(self.tape, self.functions, self.grid, programs)
        frame._outer, frame._subset = self, subset
        return frame

    def regroup_by(self, *traits: Tensor) -> None:
        """Start again with programs of equal traits together, if it is not too late and they are of few kinds.

        This is how the ragged edges of a grid get batches of their own, in which every access is a plain view.
        """
        if self._spare_groups == 0 or self.tape.has_run:
            return
        kinds = torch.zeros_like(self.programs)
        for trait in traits:
            distinct, numbered = trait.reshape(-1).unique(return_inverse=True)
            kinds = (kinds * len(distinct) + numbered).unique(return_inverse=True)[1]
        count = int(kinds.max()) + 1
        if 1 < count <= self._spare_groups + 1:
            raise Regroup([self.programs[kinds == kind] for kind in range(count)])
