"""Whether torch's own CUDA kernels are out of use in this process, for the guards that must know."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpuguard._core.ladder import Fault


@dataclass
class Borrowing:
    fault: Fault | None = None  # why torch's operators run on borrowed kernels; None while they do not
    when_begun: list[Callable[[], None]] = field(default_factory=list)


borrowing = Borrowing()
