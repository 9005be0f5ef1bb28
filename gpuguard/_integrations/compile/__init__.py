"""torch.compile and Inductor."""

from gpuguard._core.integration import Integration, PatchPoint

INTEGRATION = Integration(
    "compile",
    __name__,
    (
        PatchPoint("torch", "guard:patch_forward"),
        PatchPoint("torch._inductor.compile_fx", "guard:patch_backward"),
        PatchPoint("torch.nn.attention.flex_attention", "uncompiled:patch_flex_attention"),
        PatchPoint("torch._dynamo", "triton_imports:hide_if_broken", "before"),
        PatchPoint("torch._inductor.async_compile", "inductor_kernels:patch_compiler", site="triton"),
        PatchPoint("torch._inductor.codecache", "inductor_kernels:patch_cache_key", site="triton"),
        PatchPoint("torch._inductor.triton_bundler", "cache_files:patch_bundles", site="triton"),
        PatchPoint("torch._inductor.runtime.triton_heuristics", "cache_modules:patch_kernels", site="triton"),
        PatchPoint("torch._inductor.utils", "cache_files:patch_folder"),
        PatchPoint("torch._inductor.runtime.runtime_utils", "cache_files:patch_folder"),
        PatchPoint("torch._inductor.runtime.cache_dir_utils", "cache_files:patch_folder"),
        PatchPoint("torch._inductor.runtime.autotune_cache", "cache_files:patch_best_configs"),
        PatchPoint("torch._inductor.codecache", "cache_files:patch_files"),
        PatchPoint("torch._inductor.codecache", "cache_modules:patch"),
        PatchPoint("torch._inductor.output_code", "cache_modules:patch_graphs"),
        PatchPoint("torch._inductor.async_compile", "cache_modules:patch_workers"),
        PatchPoint("torch._inductor.cpp_builder", "host_build:patch"),
        PatchPoint("torch._inductor.runtime.static_cuda_launcher", "static_launcher:patch"),
        PatchPoint("vllm.compilation.compiler_interface", "vllm:patch"),
    ),
    doctor="doctor:DOCTOR",
)
