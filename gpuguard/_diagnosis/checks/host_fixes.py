"""How this particular Python gets a compiler and its headers."""

from collections.abc import Sequence
from pathlib import PurePath

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Manual, Note, Run, Step, one_of
from gpuguard._diagnosis.commands import Shell

# A system's installer, its compilers, and its Python's headers.
_PACKAGES = {
    "debian": ("apt-get install", "build-essential", "python{0}.{1}-dev"),
    "fedora": ("dnf install", "gcc gcc-c++", "python{0}.{1}-devel"),
    "suse": ("zypper install", "gcc gcc-c++", "python{0}{1}-devel"),
    "arch": ("pacman -S", "gcc", "python"),
    "alpine": ("apk add", "build-base", "python3-dev"),
}


def compiler_steps(shell: Shell) -> list[Step]:
    """Empty: the catalogue's general words are the best there are, as on Windows, where every Python needs MSVC."""
    origin = shell.origin
    by_conda: list[Step] = []
    by_system: list[Step] = []
    if origin.conda_prefix:
        install = Run(("conda", "install", "--prefix", origin.conda_prefix, "--channel", "conda-forge", "gcc", "gxx"))
        by_conda = [Note("Install gcc and g++ with conda, and activate the environment:"), install]
    if origin.system in _PACKAGES:
        installer, compilers, _ = _PACKAGES[origin.system]
        words = f"{'Or install' if by_conda else 'Install'} gcc and g++ as an administrator:"
        by_system = [Note(words), Run((*installer.split(), *compilers.split()))]
    return [one_of(by_conda, by_system)] if (by_conda or by_system) and not shell.is_windows else []


def header_steps(shell: Shell, python: Release, home: PurePath, folders: Sequence[str] = ("include",)) -> list[Step]:
    origin = shell.origin
    if origin.conda_prefix:
        reinstall = Run(("conda", "install", "--prefix", origin.conda_prefix, "--force-reinstall", f"python={python}"))
        return [Note("conda's Python comes with them, so install it again:"), reinstall]
    if not shell.is_windows and origin.is_systems_own:
        if origin.system not in _PACKAGES:
            return [Manual(f"Install your system's development package for Python {python}.")]
        installer, _, headers = _PACKAGES[origin.system]
        return [Note("As an administrator:"), Run((*installer.split(), headers.format(*python)))]
    copy = Manual(f"Copy {' and '.join(folders)} from a full Python {python} into {home}")
    if shell.is_windows:
        return [copy, Note("Python's own installer has them, and so has its NuGet package, under tools.")]
    return [copy, Note("The system's development package would not serve this Python, which is not the system's.")]
