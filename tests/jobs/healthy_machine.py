"""The doctor, and then the guard's checks, where torch is only the files that describe a build."""

import contextlib
import io
import json
import os
import platform

import gpuguard
from gpuguard._cli import main
from gpuguard._compat.builds import mismatch_codes
from gpuguard._core import state
from gpuguard._machine.gpus import visible_gpus
from gpuguard._machine.packages import package_folder
from gpuguard._machine.suspects import has_suspect_gpu
from gpuguard._machine.torch_build import read_build


def examine(env, processor=None, kernel=None):
    os.environ.update(env)
    if processor:
        platform.machine, platform.release = lambda: processor, lambda: kernel
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", "--json"])
    found = {"status": status, "diagnoses": json.loads(output.getvalue())["diagnoses"], "mismatch": None}
    build = read_build(package_folder("torch"))
    found["is_watched"] = has_suspect_gpu(
        lambda arch, cuda: bool(mismatch_codes(build.cuda, build.targets, arch, cuda))
    )
    if package_folder("triton"):
        state.reset()
        import triton  # noqa: F401

        from gpuguard._integrations.triton.compiler import precheck
        from gpuguard._machine.triton_install import as_published, read_triton

        arch = visible_gpus()[0].arch
        answers = read_triton(package_folder("triton"), arch)
        published = as_published(answers.folder, answers.version, arch)
        assert "TRITON_PTXAS_PATH" in env or published.ptxas_candidates == answers.ptxas_candidates[:1]
        found |= {"mismatch": precheck(arch) and precheck(arch).diagnosis.summary, "variable": answers.ptxas_variable}
    assert gpuguard.report()["events"] == []
    return found
