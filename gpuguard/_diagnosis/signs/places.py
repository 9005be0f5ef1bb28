"""Words that show where a generic error comes from."""

TRITON_FRAMES = ("triton/{runtime|compiler|backends|common|third_party|tools|_C|knobs|windows_utils|__init__}",)
INDUCTOR_FRAMES = ("torch/_inductor/", "torchinductor/{codecache|compile_fx}")
INDUCTOR_WRAPPERS = ("backend='{inductor|compile_fn}' raised", "InductorError", "SubprocException")
TOOLCHAIN = (*TRITON_FRAMES, *INDUCTOR_FRAMES, *INDUCTOR_WRAPPERS)

CACHE_FOLDERS = (
    ".triton{/cache|/dump|/autotune|'}",
    "torchinductor_",
    "{triton|inductor|torch_compile}{_|-|}cache",
    "tmp.pid_",
    "__grp__",
)
# The code that reads and writes the caches, and calls nothing of the user's.
CACHE_CODE = (
    "triton/runtime/{cache|build}.py",
    "triton/compiler/{compiler|make_launcher}.py",
    "triton/compiler.py",
    "triton/runtime/autotuner.py in check_disk_cache",
    "_inductor/{codecache|remote_cache|triton_bundler}.py",
    "_inductor/runtime/{cache_dir_utils|runtime_utils|autotune_cache|compile_tasks}.py",
    "_inductor/runtime/triton_heuristics.py in load_cached_autotuning",
    "_inductor/triton_heuristics.py in load_cached_autotuning",
    "_inductor/utils.py in cache_dir",
    "_aot_autograd/autograd_cache.py",
)
# The code that runs the C and C++ compilers.
BUILD_CODE = ("triton/{runtime|common}/build.py", "triton/compiler.py in _build", "_inductor/cpp_builder.py")
PTXAS_CODE = (
    "in {make_cubin|get_ptxas_version|_path_to_binary|path_to_ptxas|get_ptxas}",
    "triton/knobs.py",
)
LAUNCHER_MODULES = ("cuda_utils", "__triton_launcher")
GENERATED_CODE = (*TOOLCHAIN, *LAUNCHER_MODULES, *CACHE_FOLDERS, "CppCompileError", "/main.c:", "/main.c(", "main.obj")

EXTENSIONS = (
    "flash_attn",
    "{xformers|sageattention|sageattn|_qattn|spas_sage|bitsandbytes|torchvision|torchaudio|torchtext|torchao}",
    "{vllm|sgl_kernel|flashinfer|deepspeed|transformer_engine|mslk|fbgemm_gpu|natten|nunchaku|exllama|gptq|awq_}",
    "{mmcv|mmdet|detectron2|maskrcnn|pytorch3d|kaolin|nvdiffrast|tinycudann|spconv|MinkowskiEngine|pointnet2}",
    "torch_{scatter|sparse|cluster|spline_conv|extensions}",
    "{mamba_ssm|selective_scan|causal_conv1d|gaussian_rasterization|simple_knn|gsplat|groundingdino|/apex/}",
    "{custom_rasterizer|llama_cpp|ggml|cupy|onnxruntime}",
)
WINDOWS = ("WinError", "DLL load failed", ".exe", ".dll", ".pyd", "win_amd64", "AppData", "python_embeded")
