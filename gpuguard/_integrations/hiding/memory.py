"""What this process has learnt of the optional packages."""

from gpuguard._core.ladder import Fault
from gpuguard._core.state import BoundedCache

EVERYONE = ""

# By package, and by the library from which it is hidden.
broken: BoundedCache[tuple[str, str], Fault] = BoundedCache()
sought: set[str] = set()
