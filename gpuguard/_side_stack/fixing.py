"""Under `gpuguard run --fix`: have an environment looked at, once for each state of its packages and the machine."""

import os
import site
import sys

from . import stored
from .process import CHOICE, FIX, NONE

INTERRUPTED = 130


class Order:
    """What `gpuguard run --fix` hands down, as the lines of a variable."""

    def __init__(self, entry: str, run: str, surroundings: str, torch_index: str, terminal: str, *later: str) -> None:
        self.entry = entry  # the script that starts gpuguard in any Python
        self.run = run  # it tells this command from the next
        self.surroundings = surroundings  # the cards, the driver and gpuguard itself
        self.torch_index = torch_index  # empty for PyTorch's own
        self.terminal = terminal  # for the progress, since launchers capture their children's output

    def __str__(self) -> str:
        return "\n".join(vars(self).values())


def order() -> Order:
    return Order(*os.environ[FIX].split("\n"))


def stamp_text(run: str = "") -> str:
    """A stamp holds while the side stack is the same. One that names a run holds for that run alone."""
    record = os.path.join(stored.home(), stored.RECORD)
    return f"{os.stat(record).st_mtime_ns if os.path.exists(record) else 0} {run}"


def is_stamped(stamp: str) -> bool:
    try:
        with open(stamp, encoding="utf-8") as file:
            return file.read() in (stamp_text(), stamp_text(order().run))
    except OSError:
        return False


def fix_if_needed(*, is_start: bool) -> None:
    home = stored.home()
    entries = (entry for entry in sys.path if isinstance(entry, str) and not entry.startswith(home))
    holder = next((entry for entry in entries if os.path.isdir(os.path.join(entry, "torch", "lib"))), None)
    if holder is None:  # a launcher installs its own torch first
        return
    wanted, places = order(), {os.path.abspath(holder), *site.getsitepackages([sys.prefix])}
    cards = str(os.environ.get("CUDA_VISIBLE_DEVICES"))
    facts = [wanted.surroundings, wanted.torch_index, cards, *stored.listed(places)]
    stamp = os.path.join(stored.home_in_store(), "seen", stored.short_name(" ".join(facts)))
    if not is_stamped(stamp) and _run_fix(wanted, stamp) == INTERRUPTED:
        if is_start:  # an exception here would be a fatal error of the interpreter
            os._exit(INTERRUPTED)
        raise KeyboardInterrupt


def _run_fix(wanted: Order, stamp: str) -> int:
    import subprocess

    python = [sys.executable, *(["-s"] if sys.flags.no_user_site else [])]
    command = [*python, wanted.entry, "command", "gpuguard._fix.launching:main", stamp]
    env = {name: value for name, value in os.environ.items() if name != "_GPUGUARD_RUN"} | {CHOICE: NONE}
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as child:
        try:
            return child.wait()
        except KeyboardInterrupt:  # the child has it too, and tidies up
            child.wait()
            return INTERRUPTED
