"""Carry out the doctor's fix with the environment's own package manager, check the result, and keep a way back.

The exit status is 0 if the fault is gone or nothing needs fixing, 1 if it is not, and 2 on a usage error.
"""

import argparse
import sys

from gpuguard._compat.builds import INDEX
from gpuguard._fix.conversation import Conversation
from gpuguard._fix.dialogue import Dialogue
from gpuguard._fix.extensions import Wishes
from gpuguard._fix.output import Output

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and change nothing")
    parser.add_argument("--json", action="store_true", help="print JSON; all else goes to stderr")
    parser.add_argument("--undo", action="store_true", help="go back to the builds from before the last fix")
    parser.add_argument("--aside", action="store_true", help="leave the packages alone, and lay a side stack over them")
    options.add_torch_index(parser)
    purpose = "take prebuilt wheels of the extensions at fault from this index or folder"
    parser.add_argument("--extension-index", type=options.index, metavar="URL", help=purpose)
    purpose = "rebuild this extension from the source that it was installed from; may be repeated"
    parser.add_argument("--build", action="append", default=[], metavar="PACKAGE", help=purpose)
    options.add_python(parser)


def main(arguments: argparse.Namespace) -> int:
    talk = Conversation(Output(sys.stderr if arguments.json else sys.stdout), arguments.yes, arguments.dry_run)
    dialogue = Dialogue(
        talk,
        getattr(arguments, "torch_index", INDEX),
        "--aside asks for that" if arguments.aside else "",
        wishes=Wishes(arguments.extension_index, arguments.build),
    )
    status = dialogue.run(undoes=arguments.undo)
    if arguments.json:
        print(talk.as_json_text())
    return status
