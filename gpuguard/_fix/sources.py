"""Where a wheel comes from: the configured index if it has the wanted build, and otherwise PyTorch's."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from packaging.requirements import Requirement

from gpuguard._compat.builds import INDEX
from gpuguard._compat.wheels import Wheel
from gpuguard._machine.sources import local_folder

from .commands import Runner
from .installers import Forbidden, Installer, Unreachable

_VARIANT = re.compile(r"/(cu\d+|cpu|xpu|rocm[\d.]+)$")


@dataclass(frozen=True)
class Source:
    """A place in PyTorch's index. Only the package's own page is used, so nothing else is taken from there."""

    variant: str
    url: str  # of the index, or of the flat folder
    links: str  # the page or folder that lists this package's wheels

    @property
    def is_flat(self) -> bool:
        return self.links.rstrip("/") == self.url or not self.links.endswith(("/", ".html"))


@dataclass(frozen=True)
class Download:
    name: str
    requirement: str
    source: Source | None = None  # None: the configured index
    with_dependencies: bool = False
    known_version: str = ""  # where the requirement names none
    make: Callable[[Runner], None] | None = None  # for a wheel that does not exist yet

    @property
    def version(self) -> str:
        return self.requirement.removeprefix(self.name).lstrip("=") or self.known_version or "(the newest)"


@dataclass
class Sources:
    installer: Installer
    torch_index: str | None
    _unreachable: dict[str, str] = field(default_factory=dict)  # the indexes that did not answer, and what was said
    _forbidding: dict[str, str] = field(default_factory=dict)  # those that refused a page
    _answers: dict[tuple[str, str | None], bool] = field(default_factory=dict)

    def find_wheel(self, wheel: Wheel) -> Download | None:
        # `==2.8.0` would also take a mirror's 2.8.0+cpu.
        plain = wheel.requirement if wheel.name == "triton-windows" else f"{wheel.name}==={wheel.version}"
        tagged = [f"{wheel.name}=={wheel.version}+{wheel.variant}"] if wheel.variant else []
        wanted = [plain, *tagged] if wheel.is_plain else tagged
        if found := next((each for each in wanted if self._has(each, None)), None):
            return Download(wheel.name, found)
        if not wheel.variant:
            return None
        return self._in_torch_index(wheel.name, wheel.requirement, wheel.variant, is_ambiguous=not wheel.is_tagged)

    def find_requirement(self, name: str, requirement: str, index: str | None) -> Download | None:
        if index is None:
            return Download(name, requirement) if self._has(requirement, None) else None
        if not index.startswith(f"{INDEX}/"):
            return None
        return self._in_torch_index(name, requirement, index.removeprefix(f"{INDEX}/"), is_ambiguous=True)

    def _in_torch_index(self, name: str, requirement: str, variant: str, *, is_ambiguous: bool) -> Download | None:
        """`is_ambiguous`: its builds share one version, so only the folder tells them apart."""
        for source in self._places(name, variant, is_ambiguous):
            if self._has(requirement, source.links):
                return Download(name, requirement, source)
        return None

    def _places(self, name: str, variant: str, is_ambiguous: bool) -> Iterator[Source]:
        """Mirrors copy PyTorch's layout, or hold each variant's wheels in one folder, or all of them."""
        if self.torch_index is None:
            return
        base = self.torch_index.rstrip("/")
        if named := _VARIANT.search(base):
            folders = [base] if named[1] == variant else []
        else:
            folders = [f"{base}/{variant}", *([] if base == INDEX or is_ambiguous else [base])]
        for url in folders:
            yield from pages_of(name, url, variant, may_be_flat=base != INDEX)

    def _has(self, requirement: str, links: str | None) -> bool:
        place = _place(links)
        if (requirement, links) not in self._answers and place not in self._unreachable:
            name = Requirement(requirement).name
            try:  # uv answers for one version at a time, so first ask whether there is any
                is_listed = requirement == name or self._has(name, links)
                self._answers[requirement, links] = is_listed and self.installer.has(requirement, links)
            except Forbidden as error:  # an object store's answer for a page that it lacks
                self._answers[requirement, links], self._forbidding[place] = False, str(error)
            except Unreachable as error:
                self._unreachable[place] = str(error)
        return self._answers.get((requirement, links), False)

    @property
    def unanswered(self) -> dict[str, str]:
        """The indexes that failed or refused every page, and what was said."""
        serving = {_place(links) for (_, links), has in self._answers.items() if has}
        return {place: why for place, why in self._forbidding.items() if place not in serving} | self._unreachable

    def troubles(self) -> list[str]:
        """What may have kept a better wheel out of the plan."""
        texts = [f"{place} did not answer: {why.rstrip('.')}." for place, why in self.unanswered.items()]
        return texts + self.installer.ruled_out()


def _place(links: str | None) -> str:
    return "PyTorch's index" if links else "The configured index"


def pages_of(name: str, url: str, variant: str, *, may_be_flat: bool) -> Iterator[Source]:
    """Where an index may list a package's wheels."""
    if url.endswith(".html"):
        yield Source(variant, url, url)
    elif not url.startswith("file:"):
        yield Source(variant, url, f"{url}/{name}/")
        if may_be_flat:
            yield Source(variant, url, f"{url}/")
    elif (local_folder(url) / name / "index.html").is_file():
        yield Source(variant, url, f"{url}/{name}/index.html")
    elif (local_folder(url) / name).is_dir():
        yield Source(variant, f"{url}/{name}", f"{url}/{name}")
    elif any(local_folder(url).glob("*.whl")):
        yield Source(variant, url, url)
