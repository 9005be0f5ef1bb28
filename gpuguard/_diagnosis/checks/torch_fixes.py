"""The planner's answers as steps: the commands where a stack fits, and otherwise what stands in the way."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpuguard._compat.builds import is_beyond_table, releases, table_date
from gpuguard._compat.install import InstallConstraints, Plan, Request
from gpuguard._compat.planner import Planner, best_plan, choose_build
from gpuguard._compat.toolkits import Release, minimum_driver
from gpuguard._core.fixes import Manual, Note, OneOf, Step, one_of
from gpuguard._diagnosis.commands import Shell

JETSON_ARCHS = (72, 87)  # PyTorch's own wheels for their JetPacks have no code for these
_JETSON = (
    "On a Jetson the driver comes with JetPack. Install NVIDIA's torch for your JetPack: "
    "https://docs.nvidia.com/deeplearning/frameworks/install-pytorch-jetson-platform/"
)


@dataclass(frozen=True)
class Planned(OneOf):
    """The planner's steps as the only option, with the question, so that a report can ask all its questions at once."""

    request: Request


def install_steps(now: InstallConstraints, shell: Shell) -> list[Step]:
    """For a torch that is absent or damaged, or cannot use the cards."""
    return planned(Request(now, needs_torch=True), shell)


def planned(request: Request, shell: Shell, about: Iterable[str] | None = None) -> list[Step]:
    """`about` leaves out what serves other packages alone, unless torch changes."""
    if request.needs_torch:
        steps = _other_torch(request, shell)
    else:
        steps = _cure(request, request.faulty if about is None else frozenset(about))
    return [Planned((tuple(steps),), request)] if steps else []


def _cure(request: Request, about: frozenset[str]) -> list[Step]:
    planner = Planner(request)
    plan = next(planner.plans())
    prices = planner.price_of_a_cure(plan) if plan.build is None else {}
    notes = [Note(f"This is left as it is. {price}") for name, price in prices.items() if name in about]
    if plan.build is None and about != request.faulty:
        plan = next(Planner(replace(request, faulty=about), builds=()).plans())
    return [*_steps(plan), *notes] if plan.wheels else [*notes]


def _other_torch(request: Request, shell: Shell) -> list[Step]:
    now = request.now
    if steps := _known_builds(request):
        return steps
    if any(arch in JETSON_ARCHS for arch in now.archs):
        return [Manual(_JETSON)]
    updated = replace(request, now=replace(now, driver=None))
    if (plan := best_plan(updated)) and plan.build:
        return [Manual(f"{update_driver(plan.build.cuda, now, shell)} Then:"), *_known_builds(updated)]
    gpus = ", ".join(f"sm_{arch}" for arch in sorted(set(now.archs)))
    if elsewhere := under_another_python(updated.now, shell):
        return [Note(f"No build of torch for Python {now.python} runs on {gpus}."), *elsewhere]
    for arch in sorted(set(now.archs), reverse=True):
        if choose_build(replace(updated.now, archs=(arch,))):
            steps = _other_torch(replace(request, now=replace(now, archs=(arch,))), shell)
            return [Manual(f"No one build of torch runs on all of {gpus}. For sm_{arch}:"), *steps]
    return [
        Manual(
            f"Which build runs on {gpus} under {now.platform} is unknown to gpuguard's table of "
            f"{table_date()}. See https://pytorch.org/get-started/locally/, or build torch from source."
        )
    ]


def _known_builds(request: Request) -> list[Step]:
    """A build that the table only guesses at comes with one that is sure to exist."""
    plans = Planner(request).plans()
    if (best := next(plans, None)) is None:
        return []
    known = (plan for plan in plans if not is_beyond_table(str(plan.build)))
    if is_beyond_table(str(best.build)) and (sure := next(known, None)):
        return [one_of(_steps(best), [Note("Where the index has no such build:"), *_steps(sure)])]
    return _steps(best)


def update_driver(cuda: Release, now: InstallConstraints, shell: Shell) -> str:
    if any(arch in JETSON_ARCHS for arch in now.archs):
        return _JETSON
    version = minimum_driver(cuda, windows=shell.is_windows)
    return f"Update the NVIDIA driver to {f'{version} or later' if version else f'one for CUDA {cuda.major}'}."


def under_another_python(now: InstallConstraints, shell: Shell) -> list[Step]:
    """The steps for the nearest Python that has a fitting build. Empty: none has."""
    supported = range(10, releases()[-1].python[-1].minor + 1)
    for minor in sorted(supported, key=lambda minor: abs(minor - now.python.minor)):
        fresh = replace(now, python=Release(3, minor))
        if plan := best_plan(Request(fresh, needs_torch=True)):
            # As text: these commands are for the new environment's Python, not for this one.
            there = Shell(shell.dialect).fix(*_steps(plan))
            return [Manual(f"Make an environment with Python {fresh.python}, and run there:"), Manual(str(there))]
    return []


def _steps(plan: Plan) -> list[Step]:
    return [*plan.installs, *map(Note, plan.warnings)]
