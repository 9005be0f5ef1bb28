"""Where an environment's side stack is kept, and whether it still applies. docs/fix.md has the format."""

import os
import site
import sys

from .process import PACKAGE, POINTER, STORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable
    from typing import Any

    Stack = dict[str, Any]

SCHEMA = 1
RECORD = "record.json"
_FIELDS = {  # those that are read
    str: ("prefix", "python", "platform", "folder", "machine"),
    list: ("modules", "hidden", "absent", "places", "watched", "beneath"),
    dict: ("requests", "packages"),
}
_PRIME = 2**64 - 59


def short_name(text: str) -> str:
    """Importing hashlib would cost every start more than all the rest."""
    return f"{int.from_bytes(os.fsencode(text), 'big') % _PRIME:016x}"


def store() -> str:
    """Not the cache, which people and tools empty."""
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_DATA_HOME", "")
    if not os.path.isabs(base):
        base = os.path.join(os.path.expanduser("~"), ".local", "share")
    return os.environ.get(STORE) or os.path.join(base, "gpuguard", "stacks")


def prefix() -> str:
    return os.path.normcase(os.path.realpath(sys.prefix))


def home_in_store() -> str:
    return os.path.join(store(), short_name(f"{prefix()} {sys.implementation.cache_tag}"))


def attached_home() -> str | None:
    """The one that this environment names. That of a virtual environment's base is not its own."""
    for folder in site.getsitepackages([sys.prefix]):
        if os.path.isfile(pointer := os.path.join(folder, PACKAGE, POINTER)):
            with open(pointer, "rb") as file:
                named = os.fsdecode(file.read()).strip("\ufeff \t\r\n")
            # An undo empties this folder, so a damaged file must not name just any.
            name = os.path.basename(named)
            is_home = os.path.isabs(named) and len(name) == 16 and not name.strip("0123456789abcdef")
            return named if is_home else home_in_store()
    return None


def home() -> str:
    return attached_home() or home_in_store()


def read(path: str) -> "Stack":
    """Raises OSError or ValueError."""
    import json

    with open(path, "rb") as file:
        stack: Stack = json.load(file)
    if (schema := isinstance(stack, dict) and stack.get("schema")) != SCHEMA:
        raise ValueError(f"its record has schema {schema}, and this gpuguard reads {SCHEMA}")
    for kind, name in ((kind, name) for kind, names in _FIELDS.items() for name in names):
        if not (isinstance(stack.get(name), kind) and all(isinstance(each, str) for each in stack[name])):
            raise ValueError(f"its record is damaged, at {name}")
    if not (stack["folder"].isdecimal() and stack["requests"].keys() <= stack["packages"].keys()):
        raise ValueError("its record is damaged")
    stack["folder"] = os.path.join(os.path.dirname(path), stack["folder"])
    stack["places"] = [os.path.normpath(os.path.join(sys.prefix, place)) for place in stack["places"]]
    return stack


def name_of(entry: str) -> str:
    """The distribution whose metadata's folder this is."""
    return entry.rpartition(".")[0].partition("-")[0].lower().replace("_", "-").replace(".", "-")


def listed(places: "Iterable[str]", names: "Collection[str] | None" = None) -> list[str]:
    """The metadata's folders of these distributions, or of all. Their names hold the versions."""
    entries = (entry for place in places if os.path.isdir(place) for entry in os.listdir(place))
    found = (entry for entry in entries if entry.endswith((".dist-info", ".egg-info")))
    return sorted(entry for entry in found if names is None or name_of(entry) in names)


def is_whole(stack: "Stack") -> bool:
    return set(map(name_of, listed([stack["folder"]]))) == set(stack["packages"])


def why_stale(stack: "Stack") -> str:
    """Empty while the stack is whole, and the environment is the one that it was checked over."""
    if stack["python"] != sys.implementation.cache_tag:
        return "it was made for another release of Python"
    if not is_whole(stack):
        return f"some of its files have gone from {stack['folder']}"
    changed = set(listed(stack["places"], stack["watched"])).symmetric_difference(stack["beneath"])
    names = " and ".join(sorted(set(map(name_of, changed))))
    return names and f"the environment's own {names} changed under it"


def why_needless(stack: "Stack") -> str:
    """Empty unless the cards or the driver have changed so that the environment's own torch runs on them."""
    from . import cards

    if (needs := stack.get("own_torch_needs")) and cards.identity() != stack["machine"]:
        archs, cuda = cards.read()
        if archs and set(archs) <= set(needs["archs"]) and cuda >= needs["cuda"]:
            return "the environment's own torch fits this machine"
    return ""


def summary(stack: "Stack") -> str:
    added = (f"{name} {stack['packages'][name]}" for name in stack["requests"])
    return ", ".join([*added, *(f"no {name}" for name in stack["hidden"])])


def why_unused() -> str:
    """For a process without a side stack: the one that its environment has, if any, and why it does not apply."""
    try:
        stack = read(os.path.join(home(), RECORD))
    except (OSError, ValueError) as error:
        return f"not in use: {error}" if attached_home() or isinstance(error, ValueError) else ""
    otherwise = "this Python does not take it" if attached_home() else "it applies only under `gpuguard run`"
    return f"{summary(stack)}; not in use, since {why_stale(stack) or why_needless(stack) or otherwise}"
