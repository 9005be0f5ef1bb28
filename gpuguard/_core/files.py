"""Writing a file that nobody may read half of."""

import contextlib
import os
import stat


def write_whole(path: str | os.PathLike[str], content: bytes, mode: int | None = None) -> None:
    """After any crash the file is the old one or the new one. A link is followed, and by default the mode stays."""
    folder, name = os.path.split(target := os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):  # it raises for a loop of links, which a rename would replace
        old = stat.S_IMODE(os.stat(path).st_mode)
        mode = old if mode is None else mode
    draft = os.path.join(folder, f"{name}.{os.getpid()}.tmp")  # Wine hides a dot file, even once renamed
    try:
        with open(draft, "wb") as file:
            if mode is not None:
                os.chmod(draft, mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
