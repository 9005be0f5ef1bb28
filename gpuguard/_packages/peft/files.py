"""Up to 0.19 peft raises at an old torchao, for every model, where later releases only warn."""

import re
from dataclasses import replace
from pathlib import Path

from gpuguard._machine.companions import Package
from gpuguard._machine.inventory import read_text


def read(package: Package, folder: Path) -> Package:
    source = read_text(folder / "import_utils.py")
    minimum = re.search(r'TORCHAO_MINIMUM_VERSION = .*"(\d[\d.]*)"', source)
    raises = re.search(r"< TORCHAO_MINIMUM_VERSION:\s+raise ", source)
    return replace(package, accepts={"torchao": f">={minimum[1]}"} if minimum and raises else {})
