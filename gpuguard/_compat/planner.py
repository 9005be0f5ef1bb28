"""The planner, which gives all advice on torch and its companions: the stacks that cure the faults, the best first.

It is pure, and offline unless the caller says which wheels an index really has.
"""

import heapq
from collections.abc import Iterable, Iterator

from .builds import Build, is_beyond_table, mismatch_codes, published, release_of, releases, unlisted_builds
from .companions import builds_of
from .install import InstallConstraints, Plan, Request
from .stack_rules import Gravity
from .stacks import IsAvailable, plan_around, torch_wheel
from .toolkits import Release

_NEAREST_SHOWN = 4
_WHY_UNFIT = {"driver-too-old": "It needs a newer driver.", "torch-lacks-gpu-arch": "It has no code for the card."}


def _always(wheel: object) -> bool:
    return True


def best_plan(request: Request) -> Plan | None:
    """None: torch must change, and no build runs on the cards."""
    return next(Planner(request).plans(), None)


def choose_build(now: InstallConstraints) -> Build | None:
    plan = best_plan(Request(now, needs_torch=True))
    return plan.build if plan else None


def may_replace_torch(now: InstallConstraints) -> bool:
    """While it runs, only a published CUDA release goes: a nightly, a vendor's or the user's own build stays."""
    return bool(now.archs) and any(str(build) == now.torch for build in published(now.platform))


class Planner:
    def __init__(
        self, request: Request, is_available: IsAvailable = _always, builds: Iterable[Build] | None = None
    ) -> None:
        self.request, self.now, self.is_available = request, request.now, is_available
        if builds is None:
            builds = (*published(self.now.platform), *unlisted_builds(self.now.torch, self.now.platform))
        self._builds = sorted(builds, key=self._distance)
        self._plans: dict[Build, Plan | None] = {}  # None: no index has it

    def plans(self) -> Iterator[Plan]:
        """Where torch runs, the last plan keeps it. That one has no wheels if nothing can be done beside it."""
        kept = None if self.request.needs_torch else plan_around(None, self.request, self.is_available)
        may_move = kept is None or "torch" in self.request.faulty or may_replace_torch(self.now)
        if may_move and (kept is None or kept.mismatches):
            yield from self._moves(kept)
        if kept:
            yield kept

    def _moves(self, kept: Plan | None) -> Iterator[Plan]:
        """Asking an index is slow, and its answer only makes a stack worse: so only the best so far is asked about."""
        waiting = []
        for number, build in enumerate(self._builds):
            if not self._why_unfit(build):
                plan = self._plans[build] = plan_around(build, self.request, _always)
                if kept is None or self._is_worth(plan, kept):
                    waiting.append((self._cost(plan), number, False))
        heapq.heapify(waiting)
        while waiting:
            cost, number, is_confirmed = heapq.heappop(waiting)
            build = self._builds[number]
            if not self.is_available(torch_wheel(build, self.request)):
                self._plans[build] = None
                continue
            plan = self._plans[build] = plan_around(build, self.request, self.is_available)
            if is_confirmed:
                yield plan
            elif kept is None or self._is_worth(plan, kept):
                heapq.heappush(waiting, (max(cost, self._cost(plan)), number, True))

    def _why_unfit(self, build: Build) -> str:
        if not build.release.supports(self.now.python):
            return f"It has no wheel for Python {self.now.python}."
        if str(build) == self.now.torch and not self.request.needs_torch:
            return "It is installed."
        codes = (
            code for arch in self.now.archs for code in mismatch_codes(build.cuda, build.targets, arch, self.now.driver)
        )
        return _WHY_UNFIT.get(next(codes, ""), "")

    def _cures(self, plan: Plan, kept: Plan) -> set[str]:
        left = {"torch" if each.package == "triton" else each.package for each in plan.mismatches}
        return {
            name for name in (kept.remaining.keys() - left) & self.request.faulty if not builds_of(name).is_optional
        }

    def _applications(self, names: Iterable[str]) -> int:
        return len(self.now.applications.intersection(names))

    def _is_worth(self, plan: Plan, kept: Plan) -> bool:
        """Whether a torch that runs may go. Only an application's cure justifies a loss, and never of another."""
        cured = self._cures(plan, kept)
        if self._applications(cured):
            return not self._applications(plan.losses)
        new = (each for each in plan.mismatches if each.package not in kept.remaining)
        return bool(cured) and not plan.losses and all(each.gravity == Gravity.BY_HAND for each in new)

    def _cost(self, plan: Plan) -> tuple[int, ...]:
        gravities = [mismatch.gravity for mismatch in plan.mismatches]
        # What the tables hold against a release that they lack is a guess, so the check is left to decide.
        is_newer = is_beyond_table(self.now.torch or "0.0")
        return (
            is_newer and not is_beyond_table(str(plan.build)),
            self._applications({*plan.losses, *plan.remaining}),
            gravities.count(Gravity.TORCH),
            len(plan.losses),
            gravities.count(Gravity.PACKAGE),
            gravities.count(Gravity.REPAIRED),
        )

    def _distance(self, build: Build) -> tuple[int, ...]:
        now, release = self.now, build.release
        is_older_than_table = now.torch is not None and Release.parse(now.torch) < Release.parse(releases()[0].torch)
        anchor = (release_of(now.torch) if now.torch else None) or releases()[0 if is_older_than_table else -1]
        series = Release.parse(release.torch)
        # A driver runs any toolkit of its major version, but compiles PTX only up to its own.
        is_ahead_of_driver = now.driver is not None and build.cuda > now.driver
        toolkit = build.cuda.major * 10 + build.cuda.minor
        return (
            release.torch != (now.torch or "").partition("+")[0],
            abs(series.minor - Release.parse(anchor.torch).minor),
            -series.minor,
            -int(release.torch.rpartition(".")[2]),
            is_ahead_of_driver,
            build.variant != release.default,  # prebuilt extensions are made for the default
            toolkit if is_ahead_of_driver else -toolkit,
        )

    def passed_over(self, chosen: Plan) -> list[str]:
        """Why not the builds that are nearer to the installed torch; those with the same reason share a line."""
        if chosen.build is None:
            return []
        lines: dict[str, list[str]] = {}
        for build in self._builds[: self._builds.index(chosen.build)]:
            lines.setdefault(self._why_not(build, chosen), []).append(str(build))
        return [f"torch {_some(builds)}: {reason}" for reason, builds in lines.items()]

    def _why_not(self, build: Build, chosen: Plan) -> str:
        if reason := self._why_unfit(build):
            return reason
        if (plan := self._plans[build]) is None:
            return "No index offers it."
        worse = [text for name, text in plan.losses.items() if name not in chosen.losses]
        worse += (text for name, text in plan.remaining.items() if name not in chosen.remaining)
        return " ".join(worse) or "It was tried already, or does no better."

    def price_of_a_cure(self, kept: Plan) -> dict[str, str]:
        """For each fault that stays because its cure would break something, the nearest cure and what it breaks."""
        prices: dict[str, str] = {}
        for plan in self._plans.values():
            for name in self._cures(plan, kept) - prices.keys() if plan and plan.losses else ():
                assert plan is not None
                prices[name] = f"torch {plan.build} would cure {name}, at a price: {' '.join(plan.losses.values())}"
        return prices


def _some(builds: list[str]) -> str:
    more = len(builds) - _NEAREST_SHOWN
    return ", ".join(builds[:_NEAREST_SHOWN]) + (f" and {more} more" if more > 0 else "")
