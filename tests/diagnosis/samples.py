"""Logs written for these tests, with the words that the tools' sources print. The labels are model-labelled."""

LINUX = "/srv/jobs/env/lib/python3.11/site-packages"
WINDOWS = r"D:\tools\render\Lib\site-packages"
WINDOWS_CACHE = r"C:\\Users\\a\\AppData\\Local\\Temp\\torchinductor_a\\triton\\0"
KEY = "QWERTY234567" * 4


def trace(root, frames, message):
    """A traceback through these "file:function" frames, under a site-packages folder or at an absolute path."""
    separator = "\\" if root == WINDOWS else "/"
    lines = ["Traceback (most recent call last):", '  File "train.py", line 31, in <module>', "    main()"]
    for frame in frames.split():
        path, function = frame.split(":")
        path = path if path.startswith("/") else separator.join([root, *path.split("/")])
        lines += [f'  File "{path}", line 72, in {function}', "    result = step(state)", "             ^^^^^^^^^^^"]
    return "\n".join([*lines, message]) + "\n"


def rejections(dtype, flash, cutlass):
    return trace(
        LINUX,
        "xformers/ops/fmha/dispatch.py:_run_priority_list",
        "NotImplementedError: No operator found for `memory_efficient_attention_forward` with inputs:\n"
        f"     query       : shape=(3, 50, 4, 32) (torch.{dtype})\n"
        f"`fa2F@2.7.4` is not supported because:\n    {flash}\n"
        f"`cutlassF-pt` is not supported because:\n    {cutlass}",
    )


ASSEMBLING = "triton/backends/nvidia/compiler.py:make_cubin"
BUILDING = "triton/runtime/build.py:_build /usr/lib/python3.11/subprocess.py:check_call"
CACHING = "triton/runtime/cache.py:put"
JSON = "/usr/lib/python3.11/json/__init__.py:loads /usr/lib/python3.11/json/decoder.py:raw_decode"
PTXAS_FAILED = trace(LINUX, ASSEMBLING, "RuntimeError: `ptxas` failed with error code 255")
GCC_FAILED = trace(
    LINUX,
    BUILDING,
    "subprocess.CalledProcessError: Command '['/opt/bin/gcc', '/tmp/tmpab12/main.c', '-O3', '-shared']' returned "
    "non-zero exit status 1.",
)
NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
NO_TORCHCODEC = (
    "RuntimeError: Could not load libtorchcodec. Likely causes:\nThe PyTorch version (2.9.1+cu128) does not fit\n"
    "FFmpeg version 7: libavutil.so.59: cannot open shared object file: No such file or directory\n"
)
TOO_OLD = "requires device with capability > (8, 0) but your GPU has capability (7, 0) (too old)"
TOO_NEW = "requires device with capability <= (9, 0) but your GPU has capability (10, 0) (too new)"

# The code that must come first, and logs that show it.
FAILURES = {
    "extension-built-without-cuda": [
        trace(LINUX, "mmcv/utils/ext_loader.py:load_ext", "ModuleNotFoundError: No module named 'mmcv._ext'"),
        trace(LINUX, "groundingdino/models/ms_deform_attn.py:forward", "NameError: name '_C' is not defined"),
        "ImportError: cannot import name '_C' from 'sam2' (/srv/sam2/sam2/__init__.py)",
        "RuntimeError: nms_impl: implementation for device cuda:0 not found.",
        "RuntimeError: Detectron2 is not compiled with GPU support!",
        "ModuleNotFoundError: No module named 'fused_layer_norm_cuda'",
    ],
    "async-allocator-unsupported": [
        "Device: cuda:0 GeForce 940MX : cudaMallocAsync\nRuntimeError: CUDA error: operation not supported"
    ],
    "nvml-query-unsupported": [trace(LINUX, "pynvml.py:_check", "pynvml.NVMLError_NotSupported: Not Supported")],
    "ptx-version-too-new": [
        "ptxas k.ptx, line 5; fatal   : Unsupported .version 8.8; current version is '8.7'\n" + PTXAS_FAILED,
    ],
    "ptxas-too-old-for-gpu": [PTXAS_FAILED + "ptxas fatal   : Value 'sm_103a' is not defined for option 'gpu-name'"],
    "ptxas-missing": [
        trace(LINUX, "triton/knobs.py:transform", "RuntimeError: Cannot find ptxas"),
        trace(LINUX, ASSEMBLING, f"PermissionError: [Errno 13] Permission denied: '{LINUX}/triton/bin/ptxas'"),
    ],
    "ptxas-failed": [PTXAS_FAILED, "ptxas fatal   : Unknown option '--Ofast-compile'\n" + PTXAS_FAILED],
    "ptx-jit-unavailable": ["RuntimeError: Triton Error [CUDA]: PTX JIT compiler library not found"],
    "toolkit-newer-than-triton": ["RuntimeError: Triton only support CUDA 10.0 or higher, but got CUDA version: 13.1"],
    "triton-too-old-for-gpu": [
        "'sm_121' is not a recognized processor for this target (ignoring processor)\n"
        "ptxas fatal   : Value 'sm_121' is not defined for option 'gpu-name'\n" + PTXAS_FAILED,
    ],
    "gpu-too-old-for-triton": [
        "GPUTooOldForTriton: Found Quadro P620 which is too old to be supported by the triton GPU compiler",
        "ptxas k.ptx, line 90; error   : Feature 'ldmatrix' requires .target sm_75 or higher\n" + PTXAS_FAILED,
    ],
    "triton-codegen-crash": [
        "LLVM ERROR: Failed to compute parent layout for slice layout.",
        "python3: /build/lib/Dialect/TritonGPU/IR/Dialect.cpp:88: int rank(): Assertion `rank > 0' failed.\nAborted",
    ],
    "dtype-unsupported-on-gpu": [
        "ptxas k.ptx, line 40; error   : Feature 'cvt with .f32.bf16' requires .target sm_80 or higher\n"
        + PTXAS_FAILED,
        rejections("bfloat16", TOO_OLD, "bf16 is only supported on A100+ GPUs"),
        "RuntimeError: Current CUDA Device does not support bfloat16. Please switch dtype to float16.",
    ],
    "shared-memory-exceeded": [
        "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376."
    ],
    "triton-missing": [trace(WINDOWS, "fla/ops/chunk.py:<module>", "ModuleNotFoundError: No module named 'triton'")],
    "triton-install-conflict": [
        trace(
            LINUX, "triton/backends/__init__.py:<module>", "ImportError: cannot import name 'Lang' from 'triton.ops'"
        ),
        "ImportError: cannot import name 'Config' from 'triton' (unknown location)",
    ],
    "libtriton-load-failed": [
        "ImportError: DLL load failed while importing libtriton: Не найден указанный модуль.",  # noqa: RUF001
        f"ImportError: /lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by {LINUX}/_C/libtriton.so)",
    ],
    "triton-version-mismatch": [
        trace(LINUX, "torch/_inductor/codecache.py:get_system", "ImportError: cannot import name 'x' from 'triton.y'"),
        "AttributeError: module 'triton.language' has no attribute 'make_tensor_descriptor'",
    ],
    "kernel-source-unavailable": ["ValueError: @jit functions should be defined in a Python file"],
    "no-compiler": [
        trace(
            WINDOWS,
            "triton/runtime/build.py:_build",
            "FileNotFoundError: [WinError 2] 指定されたファイルが見つかりません。",
        ),
    ],
    "msvc-broken": [
        'cuda_utils.c\nLINK : fatal error LNK1104: Datei "LIBCMT.lib" kann nicht geöffnet werden.',
        "CppCompileError: C++ compile error\n"
        "k.h(3): fatal error C1083: 无法打开包括文件: “omp.h”: No such file or directory",
    ],
    "python-headers-missing": [
        "/tmp/tmpab12/main.c:4:10: fatal error: Python.h: No such file or directory\n" + GCC_FAILED
    ],
    "libcuda-not-found": ["/opt/bin/ld: cannot find -lcuda: No such file or directory\n" + GCC_FAILED],
    "host-compile-failed": [GCC_FAILED],
    "cache-corrupt": [
        trace(LINUX, f"triton/runtime/cache.py:get_group {JSON}", "json.decoder.JSONDecodeError: Extra data: line 1"),
    ],
    "cache-unusable": [trace(LINUX, CACHING, "OSError: [Errno 122] Disk quota exceeded")],
    "cache-race": [
        trace(LINUX, CACHING, f"FileNotFoundError: [Errno 2] No such file or directory: '/nfs/c/{KEY}/k.ttir'"),
        f"PermissionError: [WinError 5] 拒绝访问。: '{WINDOWS_CACHE}\\\\tmp.1' -> '{WINDOWS_CACHE}\\\\{KEY}'",
    ],
    "path-too-long": [
        f"FileNotFoundError: [Errno 2] No such file or directory: "
        f"'{WINDOWS_CACHE}\\\\{KEY}\\\\triton_{'add_' * 40}.ptx'",
    ],
    "locale-encoding": [
        trace(
            WINDOWS,
            "torch/_inductor/kernel/mm_common.py:load_template",
            "UnicodeDecodeError: 'cp932' codec can't decode byte 0x94 in position 8: illegal multibyte sequence",
        ),
    ],
    "compile-unsupported-platform": ["RuntimeError: torch.compile is not supported on Python 3.14+"],
    "windows-launcher-overflow": [
        trace(
            WINDOWS,
            "torch/_inductor/runtime/static_triton_launcher.py:run",
            "OverflowError: Python int too large to convert to C long",
        ),
    ],
    "attention-kernel-wrong-arch": [
        rejections("float32", "dtype=torch.float32 (supported: {torch.float16})", TOO_NEW),
        trace(LINUX, "sageattention/core.py:sageattn", NO_IMAGE),
    ],
    "attention-inputs-unsupported": [
        rejections("float64", TOO_OLD, "dtype=torch.float64 (supported: {torch.float32})"),
        "RuntimeError: attn_bias is not correctly aligned (strideM). attn_bias.stride(2) = 77",
    ],
    "xformers-dependency": ["ImportError: Requires Flash-Attention version >=2.7.1,<=2.8.2 but got 2.8.3."],
    "extension-abi-mismatch": [
        f"OSError: {LINUX}/torchaudio/lib/libtorchaudio.so: undefined symbol: _ZNK5torch8autograd4Node4nameEv",
        trace(WINDOWS, "torchaudio/_extension/utils.py:_load_lib", "OSError: [WinError 127] Процедура не найдена"),
        "RuntimeError: Tried to instantiate class 'torchaudio.Decoder', but it does not exist!",
        NO_TORCHCODEC + "FFmpeg version 6: libtorchcodec_core6.so: undefined symbol: _ZN3c105ErrorC2Ev",
        trace(LINUX, "torchvision/meta.py:<module>", "AttributeError: module 'torch.library' has no attribute 'new'"),
        "AttributeError: partially initialized module 'torchvision' from '/env/tv.py' has no attribute 'extension'",
        "Could not find the bitsandbytes CUDA binary at PosixPath('/env/bitsandbytes/libbitsandbytes_cuda128.so')",
    ],
    "extension-lacks-gpu-arch": [
        trace(LINUX, "pytorch3d/ops/knn.py:forward torch/_ops.py:__call__", NO_IMAGE),
        "error in roi_pool_forward: no kernel image is available for execution on the device",
        "NotImplementedError: No compiled cutlass_scaled_mm for CUDA device capability: 120. Required capability: 90",
        "ERROR : Arch conditional MMA instruction used without targeting sm90a compute capability. Aborting.",
    ],
    "torch-lacks-gpu-arch": [
        "UserWarning: Found GPU0 Tesla V100 which is of compute capability (CC) 7.0.\n" + trace(LINUX, "", NO_IMAGE),
    ],
    "cpu-only-torch": [
        trace(WINDOWS, "torch/cuda/__init__.py:_lazy_init", "AssertionError: Torch not compiled with CUDA enabled")
    ],
    "torch-dll-load-failed": [
        trace(WINDOWS, "torch/__init__.py:<module>", "ImportError: DLL load failed while importing _C: Module absent."),
        f"ImportError: {LINUX}/torch/lib/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent",
    ],
    "cuda-library-conflict": [
        trace(
            LINUX,
            "torch/__init__.py:<module>",
            "ImportError: libcusparseLt.so.0: cannot open shared object file: No such file or directory",
        ),
    ],
    "driver-too-old": ["RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."],
    "driver-library-mismatch": ["Error 803: system has unsupported display driver / cuda driver combination"],
    "driver-unavailable": ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."],
    "device-not-visible": [
        "RuntimeError: Attempting to deserialize object on CUDA device 3 but torch.cuda.device_count() is 2.",
    ],
    "nvcc-missing": [
        "OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root.",
        "/bin/sh: 1: /opt/cuda/bin/nvcc: not found\nninja: build stopped.\nRuntimeError: Ninja build failed.",
        "FileNotFoundError: [Errno 2] No such file or directory: '/opt/cuda/bin/nvcc'",
        "sampling.cuh:20:10: fatal error: curand.h: No such file or directory\nRuntimeError: Ninja build failed.",
        trace(LINUX, "deep_gemm/__init__.py:_find_cuda_home", "AssertionError"),
    ],
    "nvcc-version-mismatch": [
        "nvcc fatal   : Unsupported gpu architecture 'compute_120a'\nRuntimeError: Error building extension 'scan'",
        "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 12 are not supported!",
        "CUDAMismatchException: >- DeepSpeed Op Builder: Installed CUDA version 11.5 does not match the version torch "
        "was compiled with 12.6, unable to compile cuda/cpp extensions without a matching cuda version.",
        "Failed to get device capability: SM 12.x requires CUDA >= 12.9.\n"
        "RuntimeError: FlashInfer requires GPUs with sm75 or higher",
    ],
    "attention-package-missing": [
        trace(LINUX, "/srv/jobs/model.py:<module>", "ModuleNotFoundError: No module named 'flash_attn'"),
        "!!! Exception during processing !!! Can't import SageAttention: No module named 'sageattention'",
        "ImportError: This modeling file requires the following packages that were not found in your environment: "
        "einops, flash_attn. Run `pip install einops flash_attn`",
        "RuntimeError: Sage Attention backend 'sage' is not usable because of missing package.",
        "RuntimeError: flash_attn is not installed, and this model needs it",
    ],
    "torchao-version-mismatch": [
        trace(LINUX, "torchao/utils.py:<module>", "AttributeError: module 'torch.fx' has no attribute 'new_thing'"),
        "ImportError: cannot import name 'float8_weight_only' from 'torchao.quantization'",
        "ImportError: Found an incompatible version of torchao. Found 0.9.0, but only versions above 0.16.0",
    ],
    "torchcodec-missing": [
        "ImportError: To support decoding audio data, please install 'torchcodec'.",
        NO_TORCHCODEC,
    ],
    "cudagraphs-allocator-conflict": ["RuntimeError: cudaMallocAsync does not yet support getCheckpointState. If you"],
    "nccl-failed-on-gpu": [
        "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled cuda error",
        "NotImplementedError: Using RTX 4000 series doesn't support faster communication broadband via P2P or IB.",
    ],
}
CASES = [(code, log) for code, logs in FAILURES.items() for log in logs]

# The program's own bugs, and errors from outside this toolchain.
OTHER_ERRORS = [
    trace(LINUX, "torch/nn/modules/linear.py:forward", "torch.OutOfMemoryError: CUDA out of memory."),
    trace(LINUX, "triton/backends/nvidia/driver.py:__call__", "RuntimeError: Triton Error [CUDA]: misaligned address"),
    trace(LINUX, f"datasets/load.py:read {JSON}", "json.decoder.JSONDecodeError: Expecting value: line 1 column 1"),
    trace(
        LINUX,
        "/tmp/torchinductor_a/ab/cab.py:call /srv/jobs/ops.py:lookup",
        "FileNotFoundError: [Errno 2] No such file or directory: 'table.npy'",
    ),
    trace(WINDOWS, "torch/serialization.py:save", r"PermissionError: [WinError 5] Access is denied: 'D:\\runs\\a.pt'"),
    trace(WINDOWS, "numpy/random/api.py:seed", "OverflowError: Python int too large to convert to C long"),
    trace(WINDOWS, "yaml/reader.py:read", "UnicodeDecodeError: 'gbk' codec can't decode byte 0xa6 in position 3"),
    trace(LINUX, "torch/jit/frontend.py:get_source", "OSError: could not get source code"),
    "xformers 0.0.30\n" + trace(WINDOWS, "cv2/__init__.py:load", "ImportError: DLL load failed while importing cv2: x"),
    "Building wheel for psutil\nsrc/proc.c:9:10: fatal error: Python.h: No such file or directory",
    "ModuleNotFoundError: No module named 'tritonclient'",
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
    "ncclSystemError: System call failed.\nLast error:\nsocketStartConnect: Connect failed : Connection refused",
    trace(LINUX, "/srv/jobs/train.py:main", "NameError: name 'logger' is not defined"),
    "RuntimeError: cudaMallocAsync does not yet support shareIpcHandle.",
    "/usr/bin/ld: cannot find -lcudart_extras",
    "A matching Triton is not available, some optimizations will not be enabled\n"
    + trace(LINUX, "", "RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"),
    "triton.compiler.errors.CompilationError: at 3:4:\ndef k(x):\n    # Cannot find ptxas\n    tl.store(y, 1)\n    ^\n"
    "NameError('y is not defined')",
    "File /env/torch/cuda/__init__.py:305, in _lazy_init()\n--> 305     raise RuntimeError(\n"
    '    309 if not hasattr(torch._C, "_cuda_getDeviceCount"):\n'
    '    310     raise AssertionError("Torch not compiled with CUDA enabled")\n'
    "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    trace(
        LINUX,
        "triton/compiler/compiler.py:__del__",
        "AttributeError: 'CompiledKernel' object has no attribute 'module'",
    ),
]

# What jobs print and then survive.
NOTICES = [
    "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions. xFormers was built for:",
    "ERROR [fa_utils.py:57] Cannot use FA version 2 is not supported due to FA2 is only supported on devices with "
    "compute capability >= 8",
    "Skipping import of cpp extensions due to incompatible torch version 2.8.0+cu128 for torchao version 0.14.1",
    "Warning: Could not load sageattention: No module named 'sageattention'",
    "`flash-attention` package not found, consider installing for better performance: No module named 'flash_attn'.",
    "Failed to import flash_attn: No module named 'flash_attn'",
    "Error running sage attention: Failed to find C compiler, using pytorch attention instead.",
    "UserWarning: Failed to load image Python extension: libc10_cuda.so: cannot open shared object file",
    "UserWarning: Triton is not supported on current platform, roll back to CPU.",
    "W tensorflow/stream_executor/dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; "
    "dlerror: libcudart.so.11.0: cannot open shared object file: No such file or directory",
    trace(WINDOWS, "nodes/fast.py:<module>", "ModuleNotFoundError: No module named 'triton'")
    + r"Cannot import D:\ComfyUI\custom_nodes\fast module for custom nodes: No module named 'triton'",
    "UserWarning: torchcodec is not installed correctly so built-in audio decoding will fail.",
    "[gpuguard] no-compiler: No C or C++ compiler is found.",
]
UNRELATED = [
    "ValueError: too many values to unpack",
    trace(LINUX, "datasets/table.py:column", "KeyError: 'labels'"),
    "IndexError                                Traceback (most recent call last)\n/srv/jobs/rl.py in patch(trainer)",
    "The size of tensor a (3) must match the size of tensor b (4) at non-singleton dimension 1",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
]
