"""Run by a .pth file. It lends the environment gpuguard's dependencies, and probes that a small torch can pass."""

import importlib.machinery
import json
import os
import sys
import types

LENT = json.loads(os.environ.get("TEST_LENT_MODULES", "{}"))


class Lender:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [LENT[name]]) if name in LENT else None


class Probes(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda device: getattr(torch := __import__("torch"), name, getattr(torch, "probe", int))()


sys.meta_path.append(Lender)
GUARDS = {"_integrations": "compile device sdpa triton", "_packages": "flash_attn sageattention xformers"}
for folder, libraries in GUARDS.items():
    sys.modules.update({f"gpuguard.{folder}.{library}.probes": Probes(library) for library in libraries.split()})
