"""The checks, in the order in which they run. Each guarded library's own come from its probes."""

from collections.abc import Iterator
from dataclasses import replace

from gpuguard._doctor.predictions import ROWS

from .results import Check

_MORE_PROBES = {"triton": (f"{__package__}.triton_workloads:trained_norm",)}  # the doctor's have no backward pass
_NO_COMPILER = ("no-compiler", "msvc-broken")


def _libraries() -> dict[str, Check]:
    return {
        integration.site: Check(
            "healthy",
            integration.site,
            (
                *(f"{integration.package}.probes:{name}" for name in doctor.probes),
                *_MORE_PROBES.get(integration.site, ()),
            ),
            needs=(integration.site,),
            needs_gpu=doctor.needs_gpu or integration.site == "triton",
            workload=integration.site,
        )
        for integration, doctor in ROWS.values()
        if doctor.probes
    }


def _forced(libraries: dict[str, Check]) -> Iterator[Check]:
    """Borrowed kernels last until the process ends, so a site like that gets a process of its own."""
    for integration, _ in ROWS.values():
        if (check := libraries.get(integration.site)) and (integration.is_bypassed_on_retry or integration.on_forced):
            is_lasting = not integration.is_bypassed_on_retry
            needs_gpu = is_lasting or (check.needs_gpu and integration.site != "triton")
            setup = "alone" if is_lasting else "unbroken"
            yield replace(check, group="forced", setup=setup, needs_gpu=needs_gpu, forces=integration.site)


def _broken(group: str, faults: tuple[str, ...], *checks: Check) -> Iterator[Check]:
    for check in checks:
        needs_gpu = check.needs_gpu or group.startswith("ptxas")
        needs = (*check.needs, "triton") if needs_gpu else check.needs
        yield replace(check, group=group, setup=group, faults=faults, needs=needs, needs_gpu=needs_gpu)


def _own(name: str, function: str, *needs: str) -> Check:
    group, subject = name.split("/")
    return Check(group, subject, (f"{__package__}.{function}",), needs=needs)


def _borrowed() -> Iterator[Check]:
    for name in ("training", "half-precision", "product", "convolution"):
        check = _own(f"borrowed/{name}", f"device_workloads:{name.replace('-', '_')}")
        yield replace(check, setup="alone", forces="device")


def _fast_and_forced(group: str, setup: str) -> Iterator[Check]:
    for site in ("triton", "sdpa", "compile"):
        check = replace(_own(f"{group}/{site}", f"{group}:{site}_workload", site), setup=setup)
        yield check
        yield replace(check, subject=f"{site}-fallback", forces=site)


def all_checks() -> list[Check]:
    libraries = _libraries()
    triton, compile = libraries["triton"], libraries["compile"]
    too_large = ("shared-memory-exceeded",)
    return [
        *libraries.values(),
        # The times come first: forcing a site, or a failure, can leave its later calls on a slower path.
        _own("speed/triton-overhead", "speed:triton_overhead", "triton"),
        replace(_own("speed/torch-overhead", "speed:torch_overhead"), needs_gpu=False),
        _own("speed/executor-against-triton", "speed:executor_against_triton", "triton"),
        replace(_own("speed/executor-against-torch", "speed:executor_against_torch", "triton"), needs_gpu=False),
        _own("speed/attention-fallback", "speed:attention_fallback"),
        replace(_own("shared-memory/stages", "triton_workloads:too_many_stages", "triton"), faults=too_large),
        replace(_own("shared-memory/blocks", "triton_workloads:too_large_blocks", "triton"), faults=too_large),
        *_fast_and_forced("streams", "healthy"),
        _own("async/device-assert", "streams:device_assert", "triton"),  # last: CUDA is unusable after it
        *_borrowed(),
        *sorted(_forced(libraries), key=lambda check: check.setup),
        *_fast_and_forced("graphs", "unbroken"),  # last: a capture that fails leaves the allocator capturing
        *_broken("no-compiler", _NO_COMPILER, triton, compile),
        *(
            replace(_own(f"no-compiler/{name}", f"{name}:triton_workload", "triton"), setup="no-compiler")
            for name in ("streams", "graphs")
        ),
        *_broken("ptxas-missing", ("ptxas-missing",), triton, compile),
        *_broken("ptxas-fails", ("ptxas-failed",), triton),
        *_broken("spoilt-cache", ("cache-corrupt",), triton, compile),  # last: it spoils the healthy checks' caches
    ]


def select(words: list[str]) -> list[Check]:
    """The checks that any word names, or all, with the healthy ones that they are compared with.

    A word is a check's name, its group, or a site. Raises ValueError for one that names nothing.
    """
    checks = all_checks()
    names = {check.name: {check.name, check.group, check.forces or check.subject} for check in checks}
    if unknown := [word for word in words if not any(word in each for each in names.values())]:
        choices = [*dict.fromkeys(check.group for check in checks), *_libraries()]
        raise ValueError(f"{unknown[0]!r} is neither a check's name nor one of {', '.join(choices)}")
    chosen = [check for check in checks if names[check.name].intersection(words) or not words]
    workloads = {check.workload for check in chosen}
    return [check for check in checks if check in chosen or (check.group == "healthy" and check.workload in workloads)]
