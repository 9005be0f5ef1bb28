"""Changes to the user's text files that can be reversed."""

import difflib
import hashlib
import re
from pathlib import Path

from gpuguard._core.files import write_whole

from .output import FixError, without_credentials
from .record import Edit

_TOKEN = re.compile(r"\"[^\"\n]*\"|'[^'\n]*'|\w+|.", re.DOTALL)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def describe_edit(path: Path, new: str) -> Edit:
    old = path.read_bytes().decode()
    was, now = _TOKEN.findall(old), _TOKEN.findall(new)
    changes = [
        (len("".join(now[:start])), "".join(now[start:end]), "".join(was[old_start:old_end]))
        for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, was, now, False).get_opcodes()
        if kind != "equal"
    ]
    if any(without_credentials(text) != text for _, *texts in changes for text in texts):
        raise FixError(f"The line to change in {path} holds credentials, which no record may keep. Edit it yourself.")
    return Edit(digest(old.encode()), digest(new.encode()), changes)


def reverse_edit(path: Path, edit: Edit) -> bool:
    """False: the user has since changed the same places, and the file is left as it is."""
    content = path.read_bytes() if path.exists() else b""
    if digest(content) == edit.before:
        return True
    text, changes = content.decode(errors="surrogateescape"), edit.changes
    if digest(content) != edit.after:
        if not all(new and text.count(new) == 1 for _, new, _ in changes):
            return False
        changes = [(text.index(new), new, old) for _, new, old in changes]
    for offset, new, old in sorted(changes, reverse=True):
        text = text[:offset] + old + text[offset + len(new) :]
    write_whole(path, text.encode(errors="surrogateescape"))
    return True
