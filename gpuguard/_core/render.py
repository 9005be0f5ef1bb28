"""The one way in which a diagnosis is shown as text."""

import re

from gpuguard import _side_stack

from .record import Diagnosis

# C0 and C1 controls, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_OFFER = "can do this for you, check the result and undo it."
_LABEL_WIDTH = len("action: ")


def printable(text: str) -> str:
    """Spell out control characters, so that a path or a log's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str, stream: object) -> str:
    """Spell out what the stream's code page lacks."""
    encoding = getattr(stream, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def fix_text(diagnosis: Diagnosis) -> str:
    from .fixes import Fix, package_changes  # a healthy job loads this module, and needs no steps

    fix = diagnosis.fix
    return f"{fix}\n`{fix.command}` {_OFFER}" if isinstance(fix, Fix) and package_changes(fix) else fix


def render(diagnosis: Diagnosis, *, where: str = "", action: str = "") -> str:
    found = ", ".join(f"{name} {value}" for name, value in diagnosis.evidence.items())
    lines = [f"[gpuguard] {diagnosis.code}: {diagnosis.summary}"]
    aside = (stack := _side_stack.in_use()) and f"a side stack is in use, with {stack}"
    parts = {"where:": where, "found:": found, "stack:": aside, "action:": action, "fix:": fix_text(diagnosis)}
    for label, text in parts.items():
        for number, line in enumerate(text.splitlines()):
            lines.append(f"  {'' if number else label:{_LABEL_WIDTH}}{line}")
    return printable("\n".join(lines))
