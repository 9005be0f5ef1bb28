import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    value = getattr(importlib.import_module(f"tests.jobs.{module}"), function)(*json.loads(sys.argv[2]))
    Path(os.environ["JOB_RESULT"]).write_text(json.dumps(value))
