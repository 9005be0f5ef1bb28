"""What Triton, LLVM and ptxas print."""

from . import Weight, sign
from .places import INDUCTOR_FRAMES, INDUCTOR_WRAPPERS, PTXAS_CODE, TOOLCHAIN, TRITON_FRAMES

_BLACKWELL = ("sm_{100|103|110|120|121}", "RTX {5050|5060|5070|5080|5090}", "{cuda:|capability=}{100|103|120|121}")
_BEFORE_AMPERE = ("{sm_|cuda:|capability=}{50|52|60|61|70|75}", "Tesla {T4|V100|P40|P100}", "GTX 1", "RTX 20")
_ANY_REASON_FOR_PTXAS = (
    "ptx-version-too-new ptxas-too-old-for-gpu triton-too-old-for-gpu gpu-too-old-for-triton "
    "dtype-unsupported-on-gpu shared-memory-exceeded ptxas-missing triton-codegen-crash cache-unusable"
)
_ANY_REASON_FOR_A_CRASH = "triton-too-old-for-gpu gpu-too-old-for-triton dtype-unsupported-on-gpu"
_COMPILER_FAILURES = (
    "PassManager::run failed",
    "Failures have been detected while processing an MLIR pass pipeline",
    "LLVM ERROR: Cannot select",
    "failed to translate module to LLVM IR",
    "Failed to translate TritonGPU to LLVM IR",
)
_PTXAS_FAILURES = (
    "`ptxas` failed with error code {status}",
    "ptxas{.exe|-blackwell|}', '{-lineinfo|-v|--gpu-name} ... returned non-zero exit status {status}",
    "Internal Triton PTX codegen error",
    "Ptx assembly aborted due to errors",
    "Please run `ptxas ... to confirm that this is a bug in `ptxas`",
    "`ptxas` raised SIGSEGV",
    "PTXASError",
)
# Only inline assembly in the user's kernel gives these.
_BAD_ASSEMBLY = (
    "Parsing error near",
    "Not a name of any known instruction",
    "Unknown symbol",
    "Arguments mismatch for",
)
_MOVED_IN_TRITON = (
    "cannot import name '{name}' from 'triton",
    "No module named 'triton.{ops|common|backends|compiler|tools|experimental|language.extra|third_party|runtime.}",
    "No module named 'triton.{_C.libtriton.triton|language.target_info|language.math|knobs|interpreter}",
    "'{KernelMetadata|CompiledKernel|JITFunction|CudaUtils|CudaDriver}' {object |}has no attribute '{name}'",
    "Cannot set attribute 'src' directly",
    "{ASTSource|Autotuner|JITFunction|AttrsDescriptor|CUDAOptions}.__init__() {got|takes|missing}",
    "Signature keys must be string",
)

_PTXAS = (
    sign("ptx-version-too-new", "Unsupported .version {ptx}; current version is '{ptxas_reads}'"),
    sign(
        "gpu-too-old-for-triton ptxas-too-old-for-gpu",
        "Value 'sm_{30|35|37|50|52|53|60|61|62|70|72}' is not defined for option 'gpu-name'",
    ),
    sign(
        "ptxas-too-old-for-gpu",
        "Value '{arch}' is not defined for option 'gpu-name'",
        "PTX .version {ptx} does not support .target {arch}",
        "PTX version {ptx} does not support target '{arch}'",
        "Unsupported .target '{arch}'",
        explained_by="triton-too-old-for-gpu",
    ),
    sign(
        "toolkit-newer-than-triton",
        "Triton only support CUDA 10.0 or higher, but got CUDA version: {cuda}",
        "Triton only support{s|} CUDA 10.0 or higher",
    ),
    sign(
        "ptxas-missing",
        "Cannot find {ptxas|cuobjdump|nvdisasm}",
        "ptxas{.exe|-blackwell|}', '--version']' {returned non-zero exit status|died with}",
        "ptxas{.exe|}: {not found|command not found|Permission denied|cannot execute}",
        "{No such file or directory|Permission denied|Exec format error}: ... bin/{ptxas|ptxas-blackwell}'",
        "No such file or directory: 'ptxas'",
    ),
    sign("ptxas-missing", "[WinError {2|5|193|216|225|1260|4551}]", "Exec format error", raised_in=PTXAS_CODE),
    sign(
        "dtype-unsupported-on-gpu",
        "Feature '{.|cvt.|cvt with .|mma with .|}{bf16|tf32|e4m3|e5m2|e2m1} ... requires .target {needs_arch}",
        "Feature 'cvt{.f32.| with .f32.|.rn.|.f16.}bf16 ... requires .target {needs_arch}",
        "Feature '{NAME} with {.bf16|FP8} ... requires .target {needs_arch}",
    ),
    sign(
        "gpu-too-old-for-triton",
        "requires .target sm_{53|60|70|75|80} or higher",
        explained_by="dtype-unsupported-on-gpu",
    ),
    sign(
        "triton-too-old-for-gpu triton-codegen-crash",
        "Instruction '{tcgen05|wgmma} ... not supported on .target '{arch}'",
        "LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.tcgen05",
    ),
)

_CARDS = (
    sign(
        "triton-too-old-for-gpu",
        "'{arch}' is not a recognized processor for this target",
        "computeCapability not supported",
    ),
    sign(
        "gpu-too-old-for-triton",
        "Found {card} which is too old to be supported by the triton GPU compiler",
        "too old to be supported by the triton GPU compiler",
        "Triton only supports devices of CUDA Capability >= 7.0",
        "Triton requires CUDA Capability",
        "Triton is not supported on current platform",
        "GPUTooOldForTriton",
    ),
    sign(
        "dtype-unsupported-on-gpu",
        "type {dtype} not supported in this architecture",
        "{fp8e4nv|fp8e4b8|fp8e4b15|fp8e5b16} data type is not supported on CUDA",
        "Conversion from/to {dtype} is only supported on compute capability",
        "Dot op does not support {dtype} on CUDA arch",
    ),
    sign(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton",
        "Unsupported conversion from {bf16|f8E4M3FN|f8E5M2} to",
        "Unsupported conversion from {NAME} to {bf16|f8E4M3FN}",
        "LLVM ERROR: Cannot select: ... bf16",
    ),
    sign(
        "gpu-too-old-for-triton dtype-unsupported-on-gpu triton-codegen-crash",
        "Unsupported conversion from f16 to f16",
        "Unsupported rounding mode for conversion",
    ),
    sign(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton triton-codegen-crash",
        "IndexError: {map::at|invalid map<K, T> key}",
        raised_in=(*TRITON_FRAMES, *INDUCTOR_FRAMES),
    ),
    sign(
        "dtype-unsupported-on-gpu gpu-too-old-for-triton triton-codegen-crash",
        "IndexError: {map::at|invalid map<K, T> key}",
        needs_facts=True,
        near=(*TOOLCHAIN, "make_llir"),
    ),
    sign(
        "shared-memory-exceeded",
        "out of resource: shared memory, Required: {required}, Hardware limit: {limit}",
        "out of resource: {NAME} Required: {required} Hardware limit: {limit}",
        "out of resource: shared memory",
        "uses too much shared data",
        unless=("out of resource: {threads|registers|tensor memory}",),
    ),
)

_CRASHES = (
    sign("triton-too-old-for-gpu triton-codegen-crash", *_COMPILER_FAILURES, near=_BLACKWELL),
    sign(
        "gpu-too-old-for-triton triton-codegen-crash dtype-unsupported-on-gpu",
        *_COMPILER_FAILURES,
        near=_BEFORE_AMPERE,
    ),
    sign(
        "triton-too-old-for-gpu triton-codegen-crash gpu-too-old-for-triton",
        *_COMPILER_FAILURES,
        near=("TritonGPUAccelerateMatmul", "llvm.nvvm.shfl"),
    ),
    sign(
        "triton-codegen-crash gpu-too-old-for-triton triton-too-old-for-gpu",
        *_COMPILER_FAILURES,
        explained_by="dtype-unsupported-on-gpu",
    ),
    sign(
        "triton-codegen-crash",
        "{mlir|llvm}:: ... Assertion ... failed",
        "Assertion failed: ... /lib/{Dialect|Conversion|Analysis|Tools}/",
        "mma -> mma layout conversion is only supported on Ampere",
        "Unexpected mma -> mma layout conversion",
        "Unexpected MMA layout version found",
        "failed to legalize operation '{tt|triton_gpu|ttg|ttng|triton_nvidia_gpu}.",
        explained_by=_ANY_REASON_FOR_A_CRASH,
    ),
    sign(
        "triton-codegen-crash",
        "LLVM ERROR: ",
        "UNREACHABLE executed at",
        near=("triton", "mlir", "nvvm", "nvptx", "layout"),
        unless=("LLVM ERROR: out of memory",),
        explained_by=_ANY_REASON_FOR_A_CRASH,
    ),
    sign(
        "triton-codegen-crash triton-too-old-for-gpu gpu-too-old-for-triton",
        "Fatal Python error: {Segmentation fault|Aborted} ... nvidia/compiler.py",
        "Windows fatal exception: ... nvidia/compiler.py",
        "A compilation subprocess exited unexpectedly",
        explained_by="dtype-unsupported-on-gpu",
        needs_facts=True,
    ),
    sign(
        "ptxas-failed ptx-version-too-new ptxas-too-old-for-gpu",
        *_PTXAS_FAILURES,
        unless=_BAD_ASSEMBLY,
        explained_by=_ANY_REASON_FOR_PTXAS,
    ),
)

_INSTALLATION = (
    sign(
        "libtriton-load-failed",
        "DLL load failed while importing libtriton",
        "libtriton.so: {file too short|invalid ELF header|undefined symbol|cannot open|cannot read|failed to map|ELF}",
        "not found (required by ... libtriton.so)",
        "dynamic module does not define module export function (PyInit_libtriton)",
    ),
    sign(
        "libtriton-load-failed",
        "{ImportError|OSError}: ... libtriton.{so|pyd}",
        unless=("cannot import name", "No module named"),
    ),
    sign(
        "triton-install-conflict",
        "'triton' is not a package",
        "partially initialized module 'triton'",
        "module 'triton' has no attribute '{language|jit|__version__|Config|autotune|cdiv|compiler|runtime|heuristics}",
        "cannot import name '{NAME}' from 'triton' (unknown location)",
        "No module named 'triton.{language|runtime|_C|_C.libtriton}'{ |}",
        "cannot import name '{NAME}' from 'triton._C.libtriton",
        "module 'triton._C.libtriton ... has no attribute",
        "{2|3|4} active drivers",
        "{2|3} compatible backends for target",
        "Found {N} concrete subclasses of",
        "generic_type: type ... is already registered ... triton",
        unless=("No module named 'triton.{language|runtime}.", "No module named 'triton._C.libtriton.triton"),
    ),
    sign(
        "triton-install-conflict triton-version-mismatch",
        "cannot import name '{name}' from 'triton",
        "No module named 'triton.{module}",
        raised_in=TRITON_FRAMES,
    ),
    sign(
        "triton-version-mismatch",
        *_MOVED_IN_TRITON,
        raised_in=(*INDUCTOR_FRAMES, "torch/{_dynamo|utils/_triton|_higher_order_ops}", "xformers/"),
    ),
    sign("triton-version-mismatch", *_MOVED_IN_TRITON, needs_facts=True),
    sign(
        "triton-missing",
        "No module named 'triton'",
        near=("A matching Triton is not available", "triton not found; flop counting", "Error caught was"),
        weight=Weight.NOTICE,
    ),
    sign(
        "triton-missing",
        "A matching Triton is not available",
        "triton not found; flop counting will not work",
        weight=Weight.NOTICE,
    ),
    sign(
        "triton-missing",
        "Cannot find a working triton installation",
        "No module named 'triton' ",
        "No matching distribution found for triton",
        "No package metadata was found for triton",
        "TritonMissing",
        explained_by="libtriton-load-failed triton-install-conflict triton-version-mismatch",
    ),
    sign(
        "kernel-source-unavailable",
        "@jit functions should be defined in a Python file",
    ),
    sign(
        "kernel-source-unavailable",
        "OSError: {could not get source code|source code not available|lineno is out of bounds}",
        raised_in=("triton/runtime/{jit|interpreter}.py",),
    ),
    sign(
        "kernel-source-unavailable",
        "OSError: {could not get source code|source code not available}",
        near=("@triton.{jit|autotune}", *INDUCTOR_WRAPPERS),
        needs_facts=True,
    ),
)

SIGNS = (*_PTXAS, *_CARDS, *_CRASHES, *_INSTALLATION)
