"""The start-up hook of `gpuguard enable` and `gpuguard run`: it imports gpuguard just before a guarded library.

It runs in every Python of an environment, so it imports only what the interpreter has already loaded. It lives outside
the package, whose import turns the guard on.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

RUN = "_GPUGUARD_RUN"  # set under `gpuguard run`
AT_ONCE = "now"  # its value for the one Python that was given a script to guard
SIDE_STACKS = "_GPUGUARD_SIDE_STACKS"  # set under `gpuguard run`, if the user has any or has passed --fix
GUARDED = {  # each library that is patched, or whose profile says so; a test holds this to the profiles
    "accelerate",
    "bitsandbytes",
    "comfy",
    "ctranslate2",
    "datasets",
    "deepspeed",
    "diffusers",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "flashinfer",
    "groundingdino",
    "hopper",
    "lightning_utilities",
    "mmcv",
    "mslk",
    "onnxruntime",
    "peft",
    "sageattention",
    "sageattn3",
    "torch",
    "torchao",
    "torchaudio",
    "torchcodec",
    "torchvision",
    "transformers",
    "triton",
    "vllm",
    "xformers",
}

is_command = False  # this process is the console script
is_importing = False  # the import of gpuguard that is under way is ours, not the program's
is_needed = True  # gpuguard clears this as it starts


def install() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if SIDE_STACKS in os.environ:
        start_side_stack()
    if os.environ.get(RUN) == AT_ONCE:
        os.environ[RUN] = "1"
        _import_gpuguard()


def install_under_run() -> None:
    """The entry point in gpuguard_run.start, which Python 3.15 takes in the place of gpuguard_run.pth."""
    if RUN in os.environ:
        install()


def command() -> int:
    """The console script. gpuguard must know that it is a command before it reads its settings."""
    global is_command
    is_command = True
    from gpuguard._cli import main

    return main()


def pyinstaller_hooks() -> list[str]:
    """PyInstaller's entry point. It is here so that a build does not turn the guard on."""
    return [os.path.join(os.path.dirname(__file__), "_gpuguard_pyinstaller")]


def start_side_stack() -> None:
    """With the environment's own copy of that package if it has been loaded, and else with gpuguard's."""
    name = "_gpuguard_side_stack"
    file = os.path.join(os.path.dirname(__file__), "gpuguard", "_side_stack", "__init__.py")
    if name not in sys.modules and os.path.exists(file):
        import _frozen_importlib
        import _frozen_importlib_external  # importlib.util would be a dozen more modules

        spec: Any = _frozen_importlib_external.spec_from_file_location(name, file)
        sys.modules[name] = _frozen_importlib.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    if name in sys.modules:
        sys.modules[name].start()


def _import_gpuguard() -> None:
    global is_importing, is_needed
    is_importing = True
    try:
        __import__("gpuguard")
    except Exception as error:
        is_uninstalled = isinstance(error, ModuleNotFoundError) and error.name == "gpuguard"
        if sys.stderr and not is_uninstalled:
            print(f"[gpuguard] guard-error: this Python runs unguarded, after {error!a}", file=sys.stderr)
    finally:
        is_importing = False
    is_needed = False


class _Finder:
    """It stays on `sys.meta_path` when it is done: removing it could make another thread's import skip a finder."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # another library's hook may ask every finder in its turn

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name == "gpuguard" and name not in self._searching:
            return self._find_gpuguard()
        if name not in GUARDED or not is_needed or name in self._searching:
            return None
        spec = self.ask_the_others(name)
        if spec is None and os.environ.get("GPUGUARD_PROVIDE"):
            _import_gpuguard()
            return self.ask_the_others(name) or getattr(sys.modules.get(name), "__spec__", None)
        # Only the loader imports gpuguard: programs also look for libraries that they never import.
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec

    def _find_gpuguard(self) -> "ModuleSpec | None":
        """The one beside this file, also for a Python of another environment. A program's import prefers its own."""
        from importlib.machinery import PathFinder

        spec = None if is_importing else self.ask_the_others("gpuguard")
        if not (spec and spec.origin):
            spec = PathFinder.find_spec("gpuguard", [os.path.dirname(__file__)])
        return spec if spec and spec.origin else None  # an uninstall can leave an empty folder

    def ask_the_others(self, name: str) -> "ModuleSpec | None":
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (finder.find_spec(name, None, None) for finder in finders)), None)
        finally:
            self._searching.discard(name)


class _Loader:
    """It starts gpuguard, and then finds the library anew, so that gpuguard's own import hook sees it."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._original: Any = spec.loader
        self._guarded: Any = self._original

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_original"), name)

    def create_module(self, spec: "ModuleSpec") -> "Any":
        if is_needed:
            _import_gpuguard()
        found = _finder.ask_the_others(spec.name)
        if found is not None and found.origin == spec.origin:
            self._guarded = found.loader
        return self._guarded.create_module(spec)

    def exec_module(self, module: "ModuleType") -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = module.__loader__ = self._original
        self._guarded.exec_module(module)


_finder = _Finder()
