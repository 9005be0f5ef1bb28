"""Some releases import a module that torchao 0.16 removed, and report that through a logger not yet defined."""

from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import read_text


def read(package: Package, folder: Path) -> Package:
    before_logger = read_text(folder / "quantizers" / "torchao" / "torchao_quantizer.py").partition("\nlogger = ")[0]
    fails = "uint4_layout" in before_logger and "\n    _update_torch_safe_globals()" in before_logger
    return replace(package, accepts={"torchao": "<0.16"} if fails else {})
