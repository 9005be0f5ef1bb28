"""Redraw docs/doctor.svg from a real run on the simulator. In the main lane: `python -m tests.device.draw_picture`."""

import io
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

from rich.console import Console

from gpuguard._core.render import printable
from gpuguard._doctor import report, terminal
from tests.support.machine import ROOT, Machine
from tests.support.overlays import ptxas

OLD_PTXAS = ptxas("12.6")


def with_short_paths(text):
    return printable(text).replace(str(OLD_PTXAS.parents[1]), "/usr/local/cuda-12.6").replace(sys.prefix, "/opt/venv")


def draw():
    console = Console(file=io.StringIO(), width=128, record=True)
    with mock.patch.object(terminal, "printable", with_short_paths):
        terminal.draw(terminal.blocks_of(report.examine(None, timeout=0)), console)
    picture = re.sub(r"\s*@font-face \{.*?\}", "", console.export_svg(title="gpuguard doctor"), flags=re.DOTALL)
    (ROOT / "docs" / "doctor.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(Path(scratch), gpu="rtx5080", env={"TRITON_PTXAS_PATH": OLD_PTXAS})
        machine.python("-c", "from tests.device.draw_picture import draw; draw()")
