"""GPUGUARD_PROVIDE=flash_attn. torch is not imported until the program imports one of these modules."""

from __future__ import annotations

import ast
import importlib
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

from gpuguard._attention.supplied import Fill, Provider
from gpuguard._core.patches import Patches

from . import FLASH_2, FLASH_3, VERSION

_PADDING = (
    *("index_first_axis", "index_first_axis_residual", "index_put_first_axis"),
    *("pad_input", "unpad_input", "unpad_input_for_concatenated_sequences"),
)
_ROTARY = (
    *("apply_rotary", "apply_rotary_emb", "apply_rotary_emb_func", "apply_rotary_emb_torch"),
    *("apply_rotary_emb_qkv_", "apply_rotary_emb_kv_", "rotate_half", "RotaryEmbedding"),
)


def _taking(source: str, names: Sequence[str]) -> Fill:
    def fill(module: ModuleType) -> None:
        ours = importlib.import_module(f"{__package__}.{source}")
        vars(module).update({name: getattr(ours, name) for name in names})

    return fill


HELPERS: dict[str, Fill] = {
    "flash_attn.bert_padding": _taking("padding", _PADDING),
    "flash_attn.layers": vars,
    "flash_attn.layers.rotary": _taking("rotary", _ROTARY),
    "flash_attn.ops": vars,
    "flash_attn.ops.triton": vars,
    "flash_attn.ops.triton.rotary": _taking("rotary", ("apply_rotary",)),
}


def provide(patches: Patches) -> None:
    modules: dict[str, Fill] = {"flash_attn": fill_package, FLASH_2: _fill_interface, **HELPERS}
    Provider(modules, {"flash-attn": VERSION}).install(patches)
    _Flash3Provider({FLASH_3[0]: _fill_interface}, {}).install(patches)


def fill_package(package: ModuleType, interface: ModuleType | None = None) -> None:
    vars(package)["__version__"] = VERSION
    functions = vars(interface or importlib.import_module(FLASH_2))
    vars(package).update({name: value for name, value in functions.items() if name.startswith("flash_attn_")})


def _fill_interface(module: ModuleType) -> None:
    from .stand_ins import fill_interface

    fill_interface(module)


class _Flash3Provider(Provider):
    """What FlashAttention 3 returns has changed over time, and a program cannot tell us which form it expects.

    So a program that only tries it, and can use flash-attn 2 in its place, does not find it.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = super().find_spec(name, path, target)
        return None if spec and _can_use_flash_2_instead(sys._getframe(1)) else spec


def _can_use_flash_2_instead(frame: FrameType) -> bool:
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("importlib", "_frozen", "gpuguard", "_gpuguard")
    ):
        frame = frame.f_back
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))))
    except (SyntaxError, ValueError):
        return False
    bodies = (node.body for node in nodes if isinstance(node, ast.Try) and node.handlers)
    is_tried = any(body[0].lineno <= frame.f_lineno <= (body[-1].end_lineno or 0) for body in bodies)
    imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return is_tried and any(name.partition(".")[0] == "flash_attn" for name in imported)
