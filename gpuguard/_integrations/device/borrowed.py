"""A job on cards that torch has no code for: when its operators may borrow the CPU's kernels, and what it is told."""

from typing import NoReturn

import torch

from gpuguard._borrowing.state import borrowing
from gpuguard._core import journal, policy
from gpuguard._core.errors import detached
from gpuguard._core.ladder import Fault
from gpuguard._core.patches import Patches
from gpuguard._machine.ranks import has_peers

_ANNOUNCEMENT = (
    "TORCH'S OPERATORS ARE RUNNING ON THE CPU, many times slower than on the GPU. The tensors stay on the card.\n"
    "GPUGUARD_DISABLE=device turns this off, and GPUGUARD_MODE=repair makes it an error."
)


def begin(fault: Fault, error: BaseException | None, patches: Patches) -> None:
    """`error` is what torch's own kernel raised, unless the site is forced."""
    from gpuguard._borrowing import aten
    from gpuguard._borrowing.loan import Loan

    loan = Loan(_Terms(fault, error))
    patches.on_undo(loan.end)
    cards = [torch.device("cuda", index) for index in range(torch._C._cuda_getDeviceCount())]
    aten.serve_all(loan, cards if fault.is_forced or policy.allows("fallback") else [])

    # TorchScript would build fused kernels with an NVRTC that may not know the card.
    could_fuse = torch._C._jit_can_fuse_on_gpu()
    torch._C._jit_override_can_fuse_on_gpu(False)
    patches.on_undo(lambda: torch._C._jit_override_can_fuse_on_gpu(could_fuse))

    borrowing.fault = fault
    patches.on_undo(lambda: setattr(borrowing, "fault", None))
    for react in borrowing.when_begun:
        react()


class _Terms:
    def __init__(self, fault: Fault, error: BaseException | None) -> None:
        self._fault, self._error = fault, error
        self._event: journal.Event | None = None
        self._scope: policy.Scope | None = None  # the one that the event was recorded in

    def permit(self) -> None:
        """The mode can differ between calls. A job's ranks may be set up after CUDA has started."""
        if self._error and not (policy.allows("fallback") and (self._event or not has_peers())):
            self._raise_torchs_error(self._error)
        scope = policy.current_scope()
        if self._event and not self._event.is_forgotten and scope == self._scope:
            self._event.count += 1
        else:
            self._event, self._scope = self._fault.record_fallback(_ANNOUNCEMENT), scope

    def _raise_torchs_error(self, kept: BaseException) -> NoReturn:
        error = detached(kept)
        if policy.is_on():
            is_one_rank = policy.allows("fallback")
            who = "one process of several" if is_one_rank else f"{policy.mode()} mode"
            self._fault.give_up(error, f"{who} does not borrow the CPU's kernels")
        raise error

    def refusal(self, why: str) -> Exception:
        return self._fault.refusal(why)
