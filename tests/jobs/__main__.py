import importlib
import json
import os
import sys
from pathlib import Path

from _pytest.assertion import install_importhook
from _pytest.config import get_config

from tests.support.collector import collect_rarely


def show_values_of_failed_assertions():
    """pytest rewrites `assert` only in its own process."""
    config = get_config()
    config.parse(["--noconftest", "--disable-plugin-autoload", "--assert=plain", "-c", os.devnull])
    install_importhook(config).mark_rewrite("tests")


if __name__ == "__main__":
    collect_rarely()
    module, function = sys.argv[1].split(":")
    show_values_of_failed_assertions()
    value = getattr(importlib.import_module(f"tests.jobs.{module}"), function)(*json.loads(sys.argv[2]))
    Path(os.environ["JOB_RESULT"]).write_text(json.dumps(value))
