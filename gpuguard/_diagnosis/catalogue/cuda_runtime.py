"""Features of CUDA that fail on a card which otherwise works: allocators, CUDA graphs, NCCL, and NVML's queries."""

import os

from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Note, SetVariable
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import cuda_of_torch, torch_for_gpu
from .entries import Cause, ErrorPattern, Evidence

TITLE = "Allocators, NCCL and NVML"

_FIRST_NCCL_FOR_RTX_50 = Release(2, 26)


def _has_the_async_allocator(here: MachineInfo, evidence: Evidence) -> bool:
    return any("cudaMallocAsync" in os.environ.get(f"PYTORCH_{each}ALLOC_CONF", "") for each in ("", "CUDA_"))


def _work_round_nccl(evidence: Evidence, shell: Shell) -> Advice:
    cuda, nccl = cuda_of_torch(evidence), evidence.get("nccl")
    is_old = (nccl is None or Release.parse(nccl) <= _FIRST_NCCL_FOR_RTX_50) and (cuda is None or cuda.major == 12)
    upgrade = [
        Note("An RTX 50 needs NCCL 2.26.5 or later, which torch 2.8 brings:"),
        *torch_for_gpu(120, {"torch": "2.8.0"}, shell),
    ]
    return [
        *(upgrade if is_old and not shell.is_windows else ()),
        Note("Where the cards cannot reach each other's memory, as GeForce cards cannot:"),
        SetVariable("NCCL_P2P_DISABLE", "1"),
        SetVariable("NCCL_IB_DISABLE", "1"),
        "In a container, pass `--ipc=host`. `NCCL_DEBUG=WARN` makes NCCL print its own reason.",
    ]


CAUSES = (
    Cause(
        "cudagraphs-allocator-conflict",
        "torch.compile's CUDA graphs cannot run under the cudaMallocAsync allocator.",
        'The modes "reduce-overhead" and "max-autotune" record CUDA graphs, which need the memory pools of torch\'s '
        "own allocator. ComfyUI chooses cudaMallocAsync unless it is told not to.",
        fix=(
            'Compile with `mode="default"` or `mode="max-autotune-no-cudagraphs"`.',
            Note("Or, unless the application chooses the allocator itself, use torch's own:"),
            SetVariable("PYTORCH_CUDA_ALLOC_CONF", "backend:native"),
        ),
        feature="cudaMallocAsync",
        avoidable=True,
    ),
    Cause(
        "async-allocator-unsupported",
        "The card or its driver has no memory pools, which the cudaMallocAsync allocator needs.",
        "Older mobile cards, cards in Windows' TCC mode and some virtual GPUs lack them. ComfyUI chooses that "
        "allocator unless it is told not to.",
        "`torch.cuda.get_allocator_backend()` is cudaMallocAsync, and the first allocation fails",
        fix=(
            Note("Unless the application chooses the allocator itself, use torch's own:"),
            SetVariable("PYTORCH_CUDA_ALLOC_CONF", "backend:native"),
        ),
        confirm=_has_the_async_allocator,
        feature="cudaMallocAsync",
        avoidable=True,
    ),
    Cause(
        "nvml-query-unsupported",
        "The card refuses a question that the program puts to NVML, although CUDA may work.",
        "Virtual GPUs, MIG slices, WSL and cards that share the host's memory do not report everything, such as their "
        "memory, power or fan speed. Programs mostly ask only in order to log the answer.",
        "nvidia-smi works, and shows N/A for that figure",
        fix=("Turn off the program's monitoring of the GPU, or catch `pynvml.NVMLError` round the call that fails.",),
    ),
    Cause(
        "nccl-failed-on-gpu",
        "NCCL fails on these cards or between them, although one card alone works.",
        "NCCL before 2.26 asks an RTX 50 for more shared memory than it has. Peer-to-peer transfers also fail between "
        "GeForce cards, under some IOMMU settings, and in a container with little shared memory.",
        "the job runs on one card, and no rank shows an earlier error of its own",
        tailored_fix=_work_round_nccl,
        feature="NCCL",
        symptoms=("nccl",),
        avoidable=True,
    ),
)

_ONE_RANKS_OWN = ("{out of memory|Failed to CUDA calloc|device-side assert|Duplicate GPU detected}",)
_DEEPER = "torch-lacks-gpu-arch driver-too-old driver-library-mismatch driver-unavailable device-not-visible"

PATTERNS = (
    ErrorPattern(
        "async-allocator-unsupported",
        "CUDA error: operation not supported",
        unless=(
            "{cudaIpc|_share_cuda_|launch_template.h|expandable_segments|zluda}",
            "{nccl|cudaHostRegister|cuMem|multiprocessing/reductions}",
        ),
        needs_facts=True,
    ),
    ErrorPattern(
        "nvml-query-unsupported",
        "NVML{Error_NotSupported|Error_NoPermission|_ERROR_NOT_SUPPORTED|Error: Not Supported}",
        "nvmlDeviceGet{NAME}{|()} failed: Not Supported",
        needs_facts=True,
    ),
    ErrorPattern(
        "cudagraphs-allocator-conflict",
        "does not yet support {checkPoolLiveAllocations|getCheckpointState|setCheckpointPoolState}",
        "does not yet support {createOrIncrefPool|getPoolUseCount|ensureExistsAndIncrefPool|beginAllocateToPool}",
    ),
    ErrorPattern(
        "nccl-failed-on-gpu",
        "ncclUnhandledCudaError",
        "ncclMaxSharedMem {N} exceeds",
        "NCCL {error|failure} ... unhandled cuda error",
        "NCCL WARN Cuda failure",
        "Cuda error {PATH}custom_all_reduce.cuh",
        "Cuda failure {|217 }'peer access is not supported between these two devices",
        "series doesn't support faster communication broadband via P2P or IB",
        "P2P is disabled between {NVLINK |}connected GPUs",
        "Error while {creating|attaching to} shared memory segment /dev/shm/nccl",
        unless=_ONE_RANKS_OWN,
        explained_by=_DEEPER,
    ),
    ErrorPattern(
        "nccl-failed-on-gpu",
        "{ncclSystemError|ncclInternalError}: ",
        "NCCL {error|failure} ... {unhandled system error|internal error}",
        unless=(
            *_ONE_RANKS_OWN,
            "{Connection refused|Connection reset|Connection closed|remote process|timed out}",
            "socket",
        ),
        explained_by=_DEEPER,
        needs_facts=True,
    ),
)
