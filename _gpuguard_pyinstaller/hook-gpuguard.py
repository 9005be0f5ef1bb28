"""PyInstaller's hook. The guards are imported by name, when their library is, so its analysis cannot see them."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1] / "gpuguard"
_FOR_COMMANDS = ("_cli", "_fix", "_selftest")  # they need a Python, which a frozen program is not

_modules = (file.relative_to(_PACKAGE).with_suffix("").parts for file in _PACKAGE.rglob("*.py"))
hiddenimports = [
    ".".join(("gpuguard", *parts)).removesuffix(".__init__") for parts in _modules if parts[0] not in _FOR_COMMANDS
]
datas = [(str(file), str(file.parent.relative_to(_PACKAGE.parent))) for file in _PACKAGE.rglob("*.json")]
# The guards import these only where the program has. They must not draw gigabytes into one that has not.
excludedimports = ["IPython", "torch", "triton", "xformers"]
module_collection_mode = "pyz+py"  # Triton and Dynamo read the source of the functions that they compile
