"""One plan for all the faults of a report, so that its fixes never ask for two versions of a package."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpuguard._compat.companions import STACK
from gpuguard._compat.install import Request
from gpuguard._compat.planner import best_plan
from gpuguard._core.fixes import Fix, Install, OneOf, Step, Steps, one_of, package_changes, steps_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.inventory import name_in
from gpuguard._packages import owner_of

from .torch_fixes import Planned, planned


def follows_torch(name: str) -> bool:
    """Whether the release to install depends on the build of torch."""
    return owner_of(name).name in STACK or (name.startswith("nvidia-") and "nvcc-cu" not in name)


def joint_request(diagnoses: Iterable[Diagnosis]) -> Request | None:
    """The first request for another torch says which cards that is for."""
    requests = [request for each in diagnoses if each.severity != "info" for request in _requests(steps_of(each.fix))]
    if not requests:
        return None
    first = next((request for request in requests if request.needs_torch), requests[0])
    companions = {name: version for request in requests for name, version in request.now.companions.items()}
    pins = tuple(dict.fromkeys(pin for request in requests for pin in request.now.pins))
    faulty = frozenset(name for request in requests for name in request.faulty)
    broken = {name for request in requests for name in request.faulty - request.outdated}
    return Request(replace(first.now, companions=companions, pins=pins), first.needs_torch, faulty, faulty - broken)


def _requests(steps: Steps) -> Iterator[Request]:
    for step in steps:
        if isinstance(step, Planned):
            yield step.request
        elif isinstance(step, OneOf):
            yield from (request for option in step.options for request in _requests(option))


def unplanned_installs(diagnoses: Iterable[Diagnosis]) -> Iterator[tuple[str, str, Install]]:
    """The name, the requirement and the step of each install that a check chose itself, such as a missing library."""
    found: dict[str, tuple[str, Install]] = {}
    for diagnosis in diagnoses:
        own = list(_unplanned(steps_of(diagnosis.fix)))
        for step in package_changes(diagnosis.fix):
            if isinstance(step, Install) and step in own:
                found |= {name_in(each): (each, step) for each in step.requirements}
    return ((name, *each) for name, each in sorted(found.items()))


def _unplanned(steps: Steps) -> Iterator[Step]:
    for step in steps:
        if not isinstance(step, OneOf):
            yield step
        elif not isinstance(step, Planned):
            yield from (each for option in step.options for each in _unplanned(option))


def under_one_plan(diagnoses: Sequence[Diagnosis], shell: Shell) -> list[Diagnosis]:
    request = joint_request(diagnoses)
    if request is None or len(diagnoses) == 1:
        return list(diagnoses)
    plan = best_plan(request)
    whole = planned(request, shell) if plan is None or plan.build else None

    def rewrite(steps: Steps) -> Iterator[Step]:
        has_whole = False
        for step in steps:
            is_for_present_torch = isinstance(step, Install) and any(
                map(follows_torch, map(name_in, step.requirements))
            )
            if whole and (is_for_present_torch or isinstance(step, Planned)):
                yield from () if has_whole else whole
                has_whole = True
            elif isinstance(step, Planned):
                yield from planned(request, shell, step.request.faulty) or [step]
            elif isinstance(step, OneOf):
                yield one_of(*(list(rewrite(option)) for option in step.options))
            else:
                yield step

    def revised(diagnosis: Diagnosis) -> Diagnosis:
        steps = tuple(rewrite(old := steps_of(diagnosis.fix)))
        if steps == old or not (isinstance(diagnosis.fix, Fix) and diagnosis.fix.is_exact):
            return diagnosis
        return replace(diagnosis, fix=shell.fix(*steps))

    return [each if each.severity == "info" else revised(each) for each in diagnoses]
