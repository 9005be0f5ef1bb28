"""What gpuguard reports about its own work."""

from .entries import Cause, ErrorPattern

TITLE = "gpuguard itself"


CAUSES = (
    Cause(
        "guard-error",
        "A step of gpuguard failed, through a bug of its own or a library whose internals have moved.",
        "gpuguard skipped that step, so the job runs as it would without it.",
        fix=("Upgrade gpuguard. If that does not help, report this message with the output of `gpuguard doctor`.",),
        severity="warning",
    ),
    Cause(
        "patch-target-moved",
        "A library has moved something that gpuguard patches, so a part of the guard is not in place.",
        "Jobs run as they would without that part. A fault that it would have absorbed is raised.",
        fix=("Upgrade gpuguard. If that does not help, report this message with the output of `gpuguard doctor`.",),
        severity="warning",
    ),
    Cause(
        "forced-fallback",
        "A site was told to use its fallback, whether or not the fast path works.",
        "GPUGUARD_FORCE tries out a fallback on a healthy machine. The second run of a `guard(retry=True)` scope "
        "does the same.",
        fix=("Remove the site from `GPUGUARD_FORCE`.",),
        severity="info",
    ),
    Cause(
        "probe-failed",
        "One of the doctor's probes failed, for a reason that gpuguard does not know.",
        "Each probe tries one feature in a process of its own. This one crashed, gave wrong values or ran out of "
        "time; the diagnosis holds its last output.",
        fix=(
            "If the machine is only slow or busy, raise `--timeout`. Otherwise do not rely on that feature here, and "
            "report the output to the library that the probe names.",
        ),
    ),
    Cause(
        "kernel-not-executable",
        "A Triton kernel cannot be compiled here, and cannot be run as torch operations either.",
        "The kernel uses something that the executor cannot reproduce exactly, such as inline assembly. It is "
        "refused before it writes anything.",
        fix=(
            "Fix the fault that keeps the kernel from compiling, or give it a fallback in plain torch with "
            "`gpuguard.register_fallback(kernel, function)`.",
        ),
    ),
)

PATTERNS: tuple[ErrorPattern, ...] = ()
