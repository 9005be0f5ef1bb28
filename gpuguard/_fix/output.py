"""All that the command prints, which never holds an index's credentials."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass, field
from typing import TextIO
from urllib.parse import unquote

from gpuguard._core.render import encodable, printable
from gpuguard._diagnosis.commands import Shell, this_shell

_HIDDEN = "****"
_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s\"'`)]+")
_CONDA_TOKEN = re.compile(r"(://[^/\s]+/t/)[^/\s]+")
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_MANAGERS_VARIABLE = re.compile(r"(PIP|UV|CONDA|MAMBA)_")
_SHORTEST_SECRET = 6  # a shorter one would also match ordinary words; inside a URL it is hidden all the same


class FixError(Exception):
    """A reason to stop, in words for the user."""


class CannotChange(FixError):
    """Why the environment's own packages must stay as they are. A side stack can still serve."""


class CheckFailed(FixError):
    """The plan was carried out, and did not do what it promised. Another plan may."""


def without_credentials(text: str) -> str:
    text = _USER_INFO.sub(_HIDDEN, text)
    return _CONDA_TOKEN.sub(rf"\1{_HIDDEN}", _QUERY.sub(rf"\1{_HIDDEN}", text))


@dataclass
class Output:
    stream: TextIO
    secrets: set[str] = field(default_factory=set)  # also hidden where a tool quotes them outside a URL
    shell: Shell = field(default_factory=this_shell)

    def __post_init__(self) -> None:
        for name, value in os.environ.items():
            if _MANAGERS_VARIABLE.match(name):
                self.learn_secrets(value)
                if name.endswith(("_PASSWORD", "_TOKEN")):
                    self.secrets.add(value)

    def learn_secrets(self, urls: str) -> None:
        # The widest reading: a password may hold a slash that nobody escaped.
        for user_info in re.findall(r"://(\S+)@", urls):
            secret = user_info.partition(":")[2] or user_info
            self.secrets |= {secret, unquote(secret)}

    def clean(self, text: str) -> str:
        text = _COLOUR.sub("", text)
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, _HIDDEN) if len(secret) >= _SHORTEST_SECRET else text
        return printable(without_credentials(text))

    def say(self, text: str = "", stream: TextIO | None = None) -> None:
        stream = stream or self.stream
        with contextlib.suppress(OSError):  # a closed terminal or a full disk must not stop a restore
            print(encodable(self.clean(self.shell.aimed(text)), stream), file=stream, flush=True)

    def complain(self, text: str) -> None:
        self.say(f"gpuguard fix: {text}", sys.stderr)
