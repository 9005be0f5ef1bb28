"""Triton's compiler and LLVM, against the card."""

from __future__ import annotations

import re

from gpuguard._core.fixes import Note
from gpuguard._diagnosis.checks import triton_fixes
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._diagnosis.redundant_steps import WithTheGuard

from .advice import (
    ASK_THE_DOCTOR,
    EXAMPLE_TORCH,
    WITHOUT_COMPILE,
    arch_of,
    own_fix,
    reinstall_torch,
    torch_for_gpu,
    triton_for_torch,
)
from .applications import COMPILE
from .entries import AMPERE, VOLTA, Cause, ErrorPattern, Evidence, Weight
from .places import COMPILING, INDUCTOR_FRAMES, NO_FRAME, TRITON_FRAMES
from .ptxas import WRONG_GPU, refuted_by_toolchain_check

TITLE = "Triton's compiler"
_AS_TORCH_OPERATIONS = WithTheGuard("Under `gpuguard run` they run as torch operations, more slowly.")


def _upgrade_triton(here: MachineInfo, evidence: Evidence) -> Advice:
    return triton_fixes.newer_triton(here) if any(chain.why_gpu_is_unknown for chain in here.toolchains) else ()


def _is_below_volta(here: MachineInfo, evidence: Evidence) -> bool | None:
    """Between Volta and Ampere it depends on the kernel."""
    return None if not here.archs or VOLTA <= here.archs[0] < AMPERE else here.archs[0] < VOLTA


def _newer_stack(evidence: Evidence, shell: Shell) -> Advice:
    arch = max(arch_of(evidence) or 120, 90)
    steps = torch_for_gpu(arch, {}, shell)
    triton = triton_for_torch({"torch": EXAMPLE_TORCH}, shell) if shell.is_windows else ()
    return [Note(f"Install a torch whose Triton knows sm_{arch}:"), *steps, *triton, ASK_THE_DOCTOR]


def _do_without_triton(evidence: Evidence, shell: Shell) -> Advice:
    package = evidence.get("package") if "under" not in evidence else None
    older = [Note("On sm_70 and sm_75, torch 2.6 with Triton 3.2 is the last supported pair:")]
    older_pair = [*older, *reinstall_torch({"torch": "2.6.0+cu126"})] if (arch_of(evidence) or VOLTA) >= VOLTA else []
    if package:
        return own_fix(package, "gpu-too-old-for-triton", evidence, shell) or [
            f"Turn off the Triton kernels of {package}.",
            _AS_TORCH_OPERATIONS,
            *older_pair,
        ]
    if "under" in evidence:
        return WITHOUT_COMPILE
    return ["Use plain torch operations in the place of `@triton.jit` kernels.", _AS_TORCH_OPERATIONS, *older_pair]


def _inductor_clues(text: str) -> Evidence:
    return {"under": COMPILE} if re.search(r"triton gpu compiler|gputoooldfor|cuda capability >= 7", text[:200]) else {}


CAUSES = (
    Cause(
        "triton-too-old-for-gpu",
        "This Triton's compiler does not know the card.",
        "Triton contains its own LLVM, which must know the architecture; a newer ptxas or toolkit does not help. "
        "Simple kernels may still work while a reduction or `tl.dot` aborts the process. The RTX 50 series (sm_120) "
        "needs Triton 3.3, which goes with torch 2.7 for CUDA 12.8.",
        "the card is newer than Triton, as an RTX 50 is for any Triton before 3.3",
        prechecks=("toolchain",),
        confirm=refuted_by_toolchain_check,
        exact_fix=_upgrade_triton,
        tailored_fix=_newer_stack,
        avoidable=True,
        symptoms=COMPILING,
        raised_as=("IndexError", "AssertionError", "ValueError"),
    ),
    Cause(
        "gpu-too-old-for-triton",
        "The card is older than Triton or Inductor supports.",
        "Inductor refuses cards below sm_70. From 3.3, Triton supports sm_80 and later: many kernels still compile "
        "for Volta and Turing, but some that use `tl.dot` do not.",
        "the card is below sm_80 (a GTX, an RTX 20, a T4, a V100 or a P40)",
        lasting=True,
        confirm=_is_below_volta,
        tailored_fix=_do_without_triton,
        clues=_inductor_clues,
        avoidable=True,
        symptoms=COMPILING,
        raised_as=("IndexError", "AssertionError", "ValueError"),
    ),
    Cause(
        "triton-codegen-crash",
        "Triton's compiler failed inside one of its own passes.",
        "The kernel got past Triton's checks, and then MLIR or LLVM failed on it. This is a bug in Triton, which "
        "usually depends on its release, the card and the block sizes.",
        "the card is one that this Triton supports, and other kernels compile",
        fix=(
            "Give the kernel other block sizes, `num_warps` or `num_stages`.",
            "On sm_70 and sm_75, Triton 3.2 (torch 2.6) compiles more kernels than later releases.",
            "Report it to Triton with the reproducer that it printed.",
        ),
        avoidable=True,
        symptoms=COMPILING,
        raised_as=("IndexError", "AssertionError", "ValueError"),
    ),
    Cause(
        "shared-memory-exceeded",
        "A kernel needs more shared memory than the card has.",
        "This is the small on-chip memory of each block, not the card's main memory, even where Inductor calls it "
        "OutOfMemoryError. Kernels tuned for an A100 (163 KB) or an H100 (227 KB) often exceed the 99 KB of an RTX "
        "card or the 64 KB of a T4. A smaller batch does not help.",
        fix=("Lower the kernel's `num_stages`, then its block sizes; for flex_attention, through `kernel_options`.",),
        avoidable=True,
        symptoms=COMPILING,
    ),
)


_BLACKWELL = ("{sm_|cuda:|capability=}{100|103|110|120|121}", "RTX {5050|5060|5070|5080|5090}")
_BEFORE_AMPERE = ("{sm_|cuda:|capability=}{50|52|60|61|70|75}", "Tesla {T4|V100|P40|P100}", "GTX 1", "RTX 20{60|70|80}")
_PASS_FAILURES = (
    "PassManager::run failed",
    "Failures have been detected while processing an MLIR pass pipeline",
    "LLVM ERROR: Cannot select",
    "failed to translate module to LLVM IR",
    "Failed to translate TritonGPU to LLVM IR",
)
_MISSING_TABLE_ENTRY = "IndexError: {map::at|invalid map<K, T> key}"

_GPUS = (
    ErrorPattern("gpu-too-old-for-triton", "'sm_{20|21|30|32|35|37}' is not a recognized processor for this target"),
    ErrorPattern(
        "toolkit-newer-than-triton ptx-version-too-new",
        "'+ptx{N}' is not a recognized feature for this target",
        weight=Weight.NOTICE,
    ),
    ErrorPattern(
        "triton-too-old-for-gpu",
        "'{arch}' is not a recognized processor for this target",
        "computeCapability not supported",
    ),
    ErrorPattern(
        "triton-too-old-for-gpu triton-codegen-crash ptxas-too-old-for-gpu",
        "{Instruction|Feature} '{tcgen05|wgmma|.tile::gather4|setmaxnreg} ... not supported on .target '{arch}'",
        "LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.tcgen05",
        "PTX with .target '{arch}' cannot be compiled for architecture",
    ),
    ErrorPattern(
        "gpu-too-old-for-triton",
        "Found {card} which is too old to be supported by the triton GPU compiler",
        "too old to be supported by the triton GPU compiler",
        "Triton only supports devices of CUDA Capability >= 7.0",
        "Triton {requires|only supports} {CUDA |compute |}capability",
        "GPUTooOldForTriton: ",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu",
        "type {dtype} not supported in this architecture",
        "{fp8e4nv|fp8e4b8|fp8e4b15|fp8e5b16} data type is not supported on CUDA",
        "Conversion from/to {dtype} is only supported on compute capability",
        "Dot op does not support {dtype} on CUDA arch",
        "The supported fp8 dtypes are",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu",
        "{bf16|bf16x2|tf32|e4m3|e4m3x2|e5m2|e5m2x2|e2m1x2}{|.f32|.f16|.f16x2}' requires .target {needs_arch}",
        "Feature 'mma with {FP8|.bf16|.tf32} ... requires .target {needs_arch}",
    ),
    ErrorPattern(
        "gpu-too-old-for-triton",
        "requires .target sm_{53|60|70|75|80} or higher",
        explained_by="dtype-unsupported-on-gpu",
    ),
    ErrorPattern(
        "gpu-too-old-for-triton triton-codegen-crash",
        "Unexpected MMA layout version found",
        "Argument rematerialization not implemented",
        "num_ctas > 1 requires NVIDIA SM90+",
    ),
    ErrorPattern("triton-codegen-crash gpu-too-old-for-triton", "Failed to compute parent layout for slice layout"),
    # From 3.3 Triton multiplies matrices below sm_80 without tensor cores, and that way takes no integers.
    ErrorPattern(
        "gpu-too-old-for-triton dtype-unsupported-on-gpu triton-codegen-crash",
        "'{tt.fp_to_fp|arith.extf}' op operand #0 must be floating-point",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton triton-codegen-crash",
        "Unsupported conversion from {bf16|f8E4M3FN|f8E4M3FNUZ|f8E5M2} to",
        "Unsupported conversion from {f16|f32} to {bf16|f8E4M3FN|f8E5M2}",
        "LLVM ERROR: Cannot select: ... bf16",
    ),
    ErrorPattern(
        "gpu-too-old-for-triton dtype-unsupported-on-gpu triton-codegen-crash",
        "Unsupported conversion from f16 to f16",
        "Unsupported rounding mode for conversion",
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton triton-codegen-crash",
        _MISSING_TABLE_ENTRY,
        raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES),
    ),
    ErrorPattern(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton triton-codegen-crash",
        _MISSING_TABLE_ENTRY,
        raised_in=(NO_FRAME,),
        needs_facts=True,
    ),
    ErrorPattern(
        "shared-memory-exceeded",
        "No valid triton configs. Report a fatal compilation error",
        needs_facts=True,
    ),
    ErrorPattern(
        "shared-memory-exceeded",
        "out of resource: shared memory, Required: {required}, Hardware limit: {limit}",
        "out of resource: {NAME} Required: {required} Hardware limit: {limit}",
        "out of resource: {shared memory|triton_}",
        "uses too much shared data",
        "Failed to set the allowed dynamic shared memory size",
    ),
)

_CRASHES = (
    ErrorPattern("triton-too-old-for-gpu triton-codegen-crash", *_PASS_FAILURES, near=_BLACKWELL),
    ErrorPattern(
        "gpu-too-old-for-triton triton-codegen-crash dtype-unsupported-on-gpu", *_PASS_FAILURES, near=_BEFORE_AMPERE
    ),
    ErrorPattern(
        "triton-too-old-for-gpu triton-codegen-crash gpu-too-old-for-triton",
        *_PASS_FAILURES,
        near=("executing [`TritonGPUAccelerateMatmul", "llvm.nvvm.shfl"),
        explained_by=WRONG_GPU,
    ),
    ErrorPattern(
        "triton-codegen-crash gpu-too-old-for-triton triton-too-old-for-gpu", *_PASS_FAILURES, explained_by=WRONG_GPU
    ),
    ErrorPattern(
        "triton-codegen-crash",
        "{mlir|llvm}:: ... : Assertion ",
        "/lib/{Dialect|Conversion|Analysis|Tools}/ ... : Assertion ",
        "Assertion failed: ... /lib/{Dialect|Conversion|Analysis|Tools}/",
        "mma -> mma layout conversion",
        "error: '{ttg|ttng|triton_gpu|llvm|nvvm|nvgpu}.{NAME}' op ",
        "error: operand #{N} does not dominate this use",
        "failed to legalize operation '{tt|triton_gpu|ttg|ttng|triton_nvidia_gpu}.",
        "UNREACHABLE executed at ... /lib/{Dialect|Conversion|Analysis|Tools}/",
        explained_by=WRONG_GPU,
    ),
    ErrorPattern(
        "triton-codegen-crash",
        "LLVM ERROR: ",
        unless=("LLVM ERROR: {out of memory|pthread_create|Symbol not found|inconsistency}", "{numba|llvmlite|rustc}"),
        explained_by=f"{WRONG_GPU} ptxas-too-old-for-gpu",
    ),
    ErrorPattern(
        "triton-codegen-crash triton-too-old-for-gpu gpu-too-old-for-triton",
        "Fatal Python error: {Segmentation fault|Aborted|Floating} ... nvidia/compiler.py",
        "Windows fatal exception: ... nvidia/compiler.py",
        "A compilation subprocess exited unexpectedly",
        explained_by=WRONG_GPU,
    ),
)

PATTERNS = (*_GPUS, *_CRASHES)
