"""The computer's main memory."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from pathlib import Path


def host_memory() -> tuple[int, int]:
    """The bytes that are available, and all of them."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its size and the load, the total, what is available, ...
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2], status[1]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    summary = Path("/proc/meminfo")
    available = summary.exists() and re.search(r"MemAvailable:\s*(\d+) kB", summary.read_text())
    return int(available[1]) * 1024 if available else total, total
