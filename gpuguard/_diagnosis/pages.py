"""The catalogue as Markdown: the page that `gpuguard explain CODE` prints, and all of them for the docs."""

from __future__ import annotations

import re

from .catalogue import CAUSES, FAMILIES, fix_for
from .causes import Cause
from .commands import Shell
from .matcher import SIGNS
from .phrases import spellings
from .signs import Sign

_SYSTEMS = {"Linux": Shell("posix"), "Windows": Shell("cmd")}
_PROGRAMS = ("python -m ", "export ", "set ", "unset ", "apt-get ", "conda ", "reg add ")
_FIELD = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = {"END": "", "SUFFIX": "", "N": "N", "PATH": "...", "NAME": "..."}
_INTRODUCTION = """\
# Diagnoses

Every code that gpuguard reports. Search this page for the words of your error, or let [`gpuguard explain`](explain.md)
do it. `gpuguard explain CODE` prints one section. In the messages, `<name>` and `...` stand for the parts that vary.

This page is generated from the catalogue: `python -m tests.diagnosis.write_docs`.
"""


def catalogue_page() -> str:
    parts = [_INTRODUCTION]
    for family, causes in FAMILIES.items():
        rows = "".join(f"| [{cause.code}](#{cause.code}) | {cause.summary} |\n" for cause in causes)
        parts.append(f"| {family} | |\n|---|---|\n{rows}")
    return "\n".join([*parts, *map(page, CAUSES.values())])


def page(cause: Cause) -> str:
    parts = [f"## {cause.code}", f"{cause.summary} {cause.explanation}"]
    if cause.check:
        parts.append(f"Where other causes print the same, it is this one if {cause.check}.")
    fixes = {system: fix_for(cause, shell) for system, shell in _SYSTEMS.items()}
    if len(set(fixes.values())) == 1:
        fixes = {"Linux and Windows": fixes["Linux"]}
    for system, fix in fixes.items():
        parts.append(f"**Fix on {system}.** {_steps(fix)}".replace("** \n", "**\n").rstrip())
    signs = [sign for sign in SIGNS if cause.code in sign.codes]
    for title, chosen in (
        ("Messages", [sign for sign in signs if not _is_generic(sign)]),
        ("Messages that count only where the log shows this toolchain", [sign for sign in signs if _is_generic(sign)]),
    ):
        if messages := dict.fromkeys(text for sign in chosen for text in printed_forms(sign)):
            parts.append(f"**{title}.**\n\n```text\n" + "\n".join(messages) + "\n```")
    return "\n\n".join(parts) + "\n"


def printed_forms(sign: Sign) -> list[str]:
    texts = (text for message in sign.messages for text in spellings(message))
    return [_FIELD.sub(lambda field: _PLACEHOLDERS.get(field[1], f"<{field[1]}>"), text).strip() for text in texts]


def _is_generic(sign: Sign) -> bool:
    return bool(sign.near or sign.after or sign.about or sign.raised_in)


def _steps(fix: str) -> str:
    lines = (f"\n\n```\n{line}\n```\n\n" if line.startswith(_PROGRAMS) else f"{line} " for line in fix.splitlines())
    return "".join(lines).replace("```\n\n\n\n```\n", "").replace(" \n", "\n")
