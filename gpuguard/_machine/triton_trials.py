"""Trial compiles in a child process, each paid for once: its result is kept beside Triton's own compiled kernels."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuguard._core.state import BoundedCache

from .packages import is_triton_imported
from .triton_children import TrialCompile, compile_in_child

_FILE = "gpuguard.trial"

_results: BoundedCache[str, TrialCompile] = BoundedCache()


def try_in_child(
    triton: Path, arch: int, options: Mapping[str, object], ttir: str | None = None, kind: object = None
) -> TrialCompile:
    """Like `compile_in_child`. Kernels of one `kind` share a trial; without one, a kernel is its own kind."""
    files = [triton / "backends" / "nvidia" / "compiler.py", *sorted(triton.glob("_C/libtriton.*"))]
    build = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    key = hashlib.sha256(repr((build, arch, kind or (options, ttir))).encode()).hexdigest()
    if key not in _results:
        cache = _tritons_cache(triton, key)
        if (trial := cache and _load(cache)) is None:
            trial = compile_in_child(triton, arch, options, ttir)
            if cache and any(trial):
                with contextlib.suppress(OSError):
                    cache.put(json.dumps(trial), _FILE, binary=False)
        _results.remember(key, trial)
    return _results[key]


def _tritons_cache(triton: Path, key: str) -> Any:
    with contextlib.suppress(OSError):
        return sys.modules["triton.runtime.cache"].get_cache_manager(key) if is_triton_imported(triton) else None
    return None


def _load(cache: Any) -> TrialCompile | None:
    with contextlib.suppress(OSError, ValueError, TypeError):  # absent or damaged
        return TrialCompile(*json.loads(Path(cache.get_file(_FILE)).read_bytes()))
    return None
