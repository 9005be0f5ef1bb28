"""A cause as Markdown: the page that `gpuguard explain CODE` prints."""

import re

from gpuguard._core.fixes import Fix

from .catalogue import PATTERNS, general_fix
from .catalogue.entries import Cause, ErrorPattern
from .commands import Shell
from .phrases import abridged, spellings

_SYSTEMS = {"Linux": Shell("posix"), "Windows": Shell("cmd")}
_FIELD = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = {"END": "", "MARK": "'", "SUFFIX": "", "N": "N", "PATH": "...", "NAME": "..."}
_MAX_SPELLINGS = 6
# These are matched by their number alone, whatever the system's language, but people search for the words.
_IN_ENGLISH = {
    "[Errno 2]": "[Errno 2] No such file or directory",
    "[Errno 13]": "[Errno 13] Permission denied",
    "[Errno 16]": "[Errno 16] Device or resource busy",
    "[Errno 20]": "[Errno 20] Not a directory",
    "[Errno 28]": "[Errno 28] No space left on device",
    "[Errno 30]": "[Errno 30] Read-only file system",
    "[Errno 36]": "[Errno 36] File name too long",
    "[Errno 39]": "[Errno 39] Directory not empty",
    "[Errno 122]": "[Errno 122] Disk quota exceeded",
    "[WinError 2]": "[WinError 2] The system cannot find the file specified",
    "[WinError 5]": "[WinError 5] Access is denied",
    "[WinError 32]": "[WinError 32] The process cannot access the file",
    "[WinError 126]": "[WinError 126] The specified module could not be found",
    "[WinError 127]": "[WinError 127] The specified procedure could not be found",
    "[WinError 183]": "[WinError 183] Cannot create a file when that file already exists",
    "[WinError 206]": "[WinError 206] The filename or extension is too long",
    "[WinError 1114]": "[WinError 1114] A dynamic link library (DLL) initialization routine failed",
    "C1083: ... ": "C1083: Cannot open include file: '",
    "LNK1104: ... ": "LNK1104: cannot open file '",
    "LNK1181: ... ": "LNK1181: cannot open input file '",
}


def page(cause: Cause) -> str:
    parts = [f"## {cause.code}", f"{cause.summary} {cause.explanation}"]
    if cause.check:
        parts.append(f"Where other causes print the same, it is this one if {cause.check}.")
    fixes = {system: general_fix(cause, shell, {}) for system, shell in _SYSTEMS.items()}
    if len(set(fixes.values())) == 1:
        fixes = {"Linux and Windows": fixes["Linux"]}
    for system, fix in fixes.items():
        parts.append(
            f"**Fix on {system}.** {_as_markdown(fix, _SYSTEMS[system.split()[0]])}".replace(" \n", "\n").rstrip()
        )
    patterns = [pattern for pattern in PATTERNS if cause.code in (pattern.codes if pattern.read else pattern.codes[:1])]
    for title, chosen in (
        ("Messages", [pattern for pattern in patterns if not _is_generic(pattern)]),
        (
            "Messages that count only where the log shows this toolchain",
            [pattern for pattern in patterns if _is_generic(pattern)],
        ),
    ):
        if messages := dict.fromkeys(text for pattern in chosen for text in printed_forms(pattern)):
            parts.append(f"**{title}.**\n\n```text\n" + "\n".join(messages) + "\n```")
    if names := _evidence_names(patterns):
        parts.insert(2, f"**Evidence from its messages:** {', '.join(names)}.")
    return "\n\n".join(parts) + "\n"


def printed_forms(pattern: ErrorPattern) -> list[str]:
    forms = []
    for message in pattern.messages:
        texts = spellings(message)
        forms += texts if len(texts) <= _MAX_SPELLINGS else [texts[0], abridged(message)]
    return [_readable(text) for text in forms]


def _readable(text: str) -> str:
    for number, words in _IN_ENGLISH.items():
        text = text.replace(number, words)
    return _FIELD.sub(lambda field: _PLACEHOLDERS.get(field[1], f"<{field[1]}>"), text).strip()


def _evidence_names(patterns: list[ErrorPattern]) -> list[str]:
    names = {name for pattern in patterns for message in pattern.messages for name in _FIELD.findall(message)}
    return [f"`{name}`" for name in sorted(names) if name.islower()]


def _is_generic(pattern: ErrorPattern) -> bool:
    return bool(pattern.near or pattern.after or pattern.about or pattern.raised_in)


def _as_markdown(fix: Fix, shell: Shell) -> str:
    lines = (f"\n\n```\n{line}\n```\n\n" if is_command else f"{line} " for line, is_command in shell.lines(fix.steps))
    return "".join(lines).replace("```\n\n\n\n```\n", "")
