"""Bringing a log, however it was saved or pasted, to one form: words with one space or one line break between them."""

import html
import re

_DEEPEST_ESCAPING = 3
_LOOKS_ESCAPED = re.compile(r"""\\(?:[\\"']|n(?![a-z])|u[0-9a-fA-F]{4}|x1b)""")
_ESCAPE = re.compile(r"""\\(?:[\\"'/nrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})""")
_ESCAPED_SPACE = {"n": "\n", "r": "\r", "t": "\t"}
_ENTITY = re.compile(r"&(?:quot|apos|amp|lt|gt|nbsp|#\d{1,4}|#x[0-9a-fA-F]{1,4});")
# The second form is a colour code whose ESC was lost or replaced on the way.
_TERMINAL_CODE = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b]{0,400}(?:\x07|\x1b\\)|\(B)"
    r"|(?:\^\[|#033|[\ufffd\u241b\u2190])?\[\d{1,3}(?:;\d{1,3}){0,10}m"
)
_DROPPED = re.compile("[\ufeff\u200b-\u200d]")
_BOX = re.compile("[\u2500-\u257f]+")
_TYPOGRAPHY = (("\u2018", "'"), ("\u2019", "'"), ("\u201c", '"'), ("\u201d", '"'), ("\u2026", "..."))
# A box's side and the single quotes, as they read in UTF-16 without its NULs.
_LEFT_OF_UTF_16 = (("\x02%", " "), ("\x18 ", "'"), ("\x19 ", "'"))
_BACKSLASHES = re.compile(r"\\\\+")


def flatten(text: str) -> str:
    if "\\" in text:
        text = _BACKSLASHES.sub(r"\\", "\n".join(map(_unescape, text.split("\n"))))
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if "\x1b" in text or re.search(r"\[[\d;]{1,44}m", text):
        text = _TERMINAL_CODE.sub("", text)
    for remains, plain in _LEFT_OF_UTF_16:
        text = text.replace(remains, plain)
    if not text.isascii():
        text = _BOX.sub(" ", _DROPPED.sub("", text))
        for typeset, plain in _TYPOGRAPHY:
            text = text.replace(typeset, plain)
    # Markdown swallows backticks, and a UTF-16 part in an 8-bit log leaves a NUL after each letter.
    lines = (" ".join(line.split()) for line in text.replace("`", "").replace("\0", "").splitlines())
    return "\n".join(filter(None, lines))


def _unescape(line: str) -> str:
    r"""Undo JSON's or repr's escapes, but leave alone a line in which `\n` and `\t` begin `\nvidia` and `\triton`."""
    for _ in range(_DEEPEST_ESCAPING):
        if "\\" not in line or not _LOOKS_ESCAPED.search(line) or "\\" in _ESCAPE.sub("", line):
            break
        line = _ESCAPE.sub(_character, line)
    return line


def _character(escape: re.Match[str]) -> str:
    letter, digits = escape[0][1], escape[0][2:]
    if not digits:
        return _ESCAPED_SPACE.get(letter, letter)
    code = int(digits, 16)
    return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
