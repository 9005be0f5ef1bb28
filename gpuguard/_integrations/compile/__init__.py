"""torch.compile and Inductor."""

from gpuguard._core.integration import Integration, PatchPoint


def _inductor(module: str, function: str, releases: str = "", site: str | None = None) -> PatchPoint:
    return PatchPoint(f"torch._inductor.{module}", function, site=site, releases=releases)


INTEGRATION = Integration(
    "compile",
    __name__,
    (
        PatchPoint("torch", "guard:patch_forward"),
        _inductor("compile_fx", "guard:patch_backward"),
        PatchPoint("torch.nn.attention.flex_attention", "uncompiled:patch_flex_attention", releases=">=2.5"),
        PatchPoint("torch._dynamo", "triton_imports:hide_if_broken", "before"),
        _inductor("async_compile", "inductor_kernels:patch_compiler", ">=2.5", site="triton"),
        _inductor("codecache", "inductor_kernels:patch_cache_key", site="triton"),
        _inductor("triton_bundler", "cache_files:patch_bundles", ">=2.6", site="triton"),
        _inductor("runtime.triton_heuristics", "cache_modules:patch_kernels", ">=2.5", site="triton"),
        _inductor("utils", "cache_files:patch_folder"),
        _inductor("runtime.runtime_utils", "cache_files:patch_folder", ">=2.5"),
        _inductor("runtime.cache_dir_utils", "cache_files:patch_folder", ">=2.6"),
        _inductor("runtime.autotune_cache", "cache_files:patch_best_configs", ">=2.5"),
        _inductor("codecache", "cache_files:patch_files"),
        _inductor("codecache", "cache_modules:patch"),
        _inductor("output_code", "cache_modules:patch_graphs", ">=2.6"),
        _inductor("async_compile", "cache_modules:patch_workers", ">=2.5"),
        _inductor("cpp_builder", "host_build:patch", ">=2.5"),
        _inductor("runtime.static_cuda_launcher", "static_launcher:patch", ">=2.8,<2.10"),
    ),
    doctor="doctor:DOCTOR",
)
