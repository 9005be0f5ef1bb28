"""Kernels on which an old Triton may abort the process: the only way to know is to compile them in another."""

import re
import sys
from pathlib import Path
from typing import Any

from gpuguard._core.record import Diagnosis

_VOLTA, _TURING = 70, 75


def check_for_abort(ttir: str, arch: int, options: Any) -> Diagnosis | None:
    products = re.findall(r"tt\.dot .*", ttir)
    element_types = [tuple(re.findall(r"x([a-z]\w*)>", product)) for product in products]
    is_half = all(types == ("f16", "f16", "f32") for types in element_types)
    # On Volta, reducing or multiplying a product's result can abort, and a batched product never finishes compiling.
    is_plain = len(products) == 1 and not re.search(r"tt\.reduce\b|tensor<\d+x\d+x\d+x", ttir)
    if not products or (is_half and (arch == _TURING or (arch == _VOLTA and is_plain))):
        return None
    from gpuguard._machine.triton_trials import try_in_child

    # One trial serves all of a kernel's autotuned configurations, which differ only in their numbers.
    kind = re.findall(r"tt\.func public @(\w+)", ttir), element_types, re.findall(r"\btt\.(?:dot|reduce|trans)\b", ttir)
    settings = {name: getattr(options, name) for name in ("num_warps", "num_stages", "ptx_version")}
    trial = try_in_child(Path(sys.modules["triton"].__path__[0]), arch, settings, ttir, kind)
    return _describe_abort(trial.abort, ttir, arch) if trial.abort else None


def _describe_abort(last_words: str, ttir: str, arch: int) -> Diagnosis:
    from gpuguard._diagnosis.catalogue import describe
    from gpuguard._machine.gpus import name_gpu

    has_new_type = re.search(r"\b(bf16|f8E\w+)\b|x(bf16|f8E\w+)>", ttir)
    return describe(
        "dtype-unsupported-on-gpu" if has_new_type else "gpu-too-old-for-triton",
        summary=f"Triton's compiler aborts on this kernel's tl.dot for {name_gpu(arch)}.",
        abort=last_words,
    )
