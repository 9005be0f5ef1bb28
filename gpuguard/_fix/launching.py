"""The process that `gpuguard run --fix` starts in an environment that it has not seen in its present state."""

import contextlib
import os
import sys
from pathlib import Path

import filelock

from gpuguard._compat.builds import INDEX
from gpuguard._core import report_file
from gpuguard._side_stack import fixing
from gpuguard._side_stack.process import FIX, NONE

from .conversation import Conversation
from .dialogue import FAILED, INTERRUPTED, Dialogue
from .output import Output


def main(stamp: str) -> int:
    """The ranks of a job all come here at once. The first does the work, and the others wait for it."""
    order, file = fixing.order(), Path(stamp)
    report_file.keep_at("")
    with contextlib.ExitStack() as stack:
        output = Output(sys.stderr)
        with contextlib.suppress(OSError):
            if order.terminal:
                output = Output(stack.enter_context(open(order.terminal, "w", encoding=sys.stderr.encoding)))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(file.parent.with_name("seen.lock")):
                return 0 if fixing.is_stamped(stamp) else _fix(order, file, output)
        except OSError as error:
            output.complain(f"The job goes on as it is: {error}")
            return FAILED
        except KeyboardInterrupt:
            return INTERRUPTED


def _fix(order: fixing.Order, stamp: Path, output: Output) -> int:
    del os.environ[FIX]
    index = None if order.torch_index == NONE else order.torch_index or INDEX
    dialogue = Dialogue(Conversation(output, says_yes=True), index, "`gpuguard run --fix` changes none", is_quiet=True)
    status = dialogue.run(undoes=False)
    if status != INTERRUPTED:  # a download that has failed is tried again at the next start
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(fixing.stamp_text("" if dialogue.is_final else order.run), encoding="utf-8")
    return status
