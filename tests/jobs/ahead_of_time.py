"""Triton's compiler alone, for a named card. Nothing here imports torch."""

import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import gpuguard
from gpuguard._core import state
from gpuguard._integrations.triton import toolchain_repair
from gpuguard._machine.triton_install import as_published, read_triton
from gpuguard._machine.triton_trial_child import own_kernels

FOLDER = Path(triton.__path__[0])


@triton.jit
def multiply(left, right, result, size):
    """Far smaller than the trial's, which ptxas takes minutes over on an old card."""
    cells = tl.arange(0, 32)[:, None] * size + tl.arange(0, 32)[None, :]
    tl.store(result + cells, tl.dot(tl.load(left + cells), tl.load(right + cells)))


def compile_for(arch, kernel=1, **options):
    reduction = own_kernels()[0]
    source = triton.compiler.ASTSource(multiply, reduction.signature) if kernel else reduction
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def machine_code(cubin):
    """The ELF file's instructions and constants. Its other sections record the PTX text and the command."""
    table, (size, count, names) = struct.unpack_from("<Q", cubin, 0x28)[0], struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    sections = {cubin[headers[names][1] + name :].split(b"\0")[0]: cubin[at : at + n] for name, at, n in headers}
    code = {name: data for name, data in sections.items() if name.startswith((b".text.", b".nv.constant"))}
    assert any(name.startswith(b".text.") and data for name, data in code.items())
    return code


def assembled(code, ptxas, arch):
    if code.startswith(b"\x7fELF"):
        return code
    with tempfile.TemporaryDirectory() as folder:  # PTX for the driver, whose assembler is its release's ptxas
        Path(folder, "k.ptx").write_bytes(code)
        subprocess.run([ptxas, "-lineinfo", f"--gpu-name=sm_{arch}", "k.ptx", "-o", "k"], cwd=folder, check=True)
        return Path(folder, "k").read_bytes()


def set_variables(variables):
    for name in [name for name in os.environ if name.startswith("TRITON_PTXAS")]:
        del os.environ[name]
    os.environ.update(variables)


def compare_with_a_right_toolchain(cases):
    """For each case: the repair's code, and whether each kernel's machine code is that of an unguarded compile."""
    results, others = [], toolchain_repair.other_assemblers
    for case in cases:
        state.reset()
        gpuguard.install()
        set_variables(case["broken"])
        toolchain_repair.other_assemblers = tuple if case.get("by_driver") else others
        repaired = [compile_for(case["arch"], kernel).kernel for kernel in (0, 1)]
        assert {code.startswith(b"\x7fELF") for code in repaired} == {not case.get("by_driver")}
        (event,) = gpuguard.report()["events"]
        gpuguard.uninstall()
        set_variables(case["right"])
        right = [compile_for(case["arch"], kernel, **case.get("options", {})).kernel for kernel in (0, 1)]
        repaired = [assembled(code, case["right"].get("TRITON_PTXAS_PATH"), case["arch"]) for code in repaired]
        results.append([event["code"], list(map(machine_code, repaired)) == list(map(machine_code, right))])
    return results


def compare_answers_with_a_compile(arch):
    """Name a ptxas that keeps a log in the variable that Triton is said to read, and compile."""
    # An answer from a child, as the doctor gets it, and from this process, as the guard does.
    imported = sys.modules.pop("triton")
    from_child = read_triton(FOLDER, arch)
    sys.modules["triton"] = imported
    state.reset()
    answers = read_triton(FOLDER, arch)
    assert answers == from_child
    for card in (80, 90, 100):
        assert (
            as_published(FOLDER, answers.version, card).ptxas_candidates == read_triton(FOLDER, card).ptxas_candidates
        )

    (bundled,), spy, log = answers.ptxas_candidates, Path("spy").absolute(), Path("spy.log").absolute()
    spy.write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec {bundled} "$@"\n')
    spy.chmod(0o755)
    os.environ[answers.ptxas_variable] = str(spy)
    assert read_triton(FOLDER, arch).ptxas_candidates == (spy, bundled)
    ptx = compile_for(arch, kernel=0).asm["ptx"]
    assert log.read_text().splitlines()[-1].startswith(" ".join([*answers.ptxas_flags, f"--gpu-name=sm_{arch}"]))
    cuda = subprocess.check_output([bundled, "--version"], text=True).split("release ")[1].split(",")[0]
    assert f".version {answers.ptx_for(cuda)}\n" in ptx
    return answers.ptxas_variable


def with_each_own_step_failing(arch):
    """For each step: whether the compile gave Triton's own kernel or error, and the codes that were logged."""
    from gpuguard._diagnosis.checks import toolchain
    from gpuguard._integrations.triton import trial
    from gpuguard._machine import triton_questions

    def fail(*args, **kwargs):
        raise ZeroDivisionError("injected")

    def attempt(arch):
        try:
            return compile_for(arch, kernel=int(arch < 80)).name
        except RuntimeError as error:
            return str(error).split(",")[0]

    healthy = [(triton_questions, "ask"), (triton_questions, "chosen_ptxas"), (toolchain, "find_mismatch")]
    broken = [(toolchain_repair, name) for name in ("list_routes", "_retarget", "with_exact_fix", "remember_repair")]
    steps = [(trial, "check_for_abort", 75), *((owner, name, arch) for owner, name in healthy + broken)]
    results = {}
    for owner, name, card in [*steps, (toolchain_repair.ToolchainMismatch, "is_avoided_by", arch)]:
        state.reset()
        if name == "list_routes":
            break_toolchain()
        original = getattr(owner, name)
        setattr(owner, name, fail)
        results[name] = [attempt(card), sorted({event["code"] for event in gpuguard.report()["events"]})]
        setattr(owner, name, original)
    return results


def break_toolchain():
    """For Triton 3.2, which remembers its ptxas."""
    os.environ["TRITON_PTXAS_PATH"] = os.environ["NEWER_PTXAS"]
    names = triton.backends.backends["nvidia"].compiler.parse_options.__globals__
    for function in (names["_path_to_binary"].__wrapped__, names["get_ptxas_version"], names["get_features"]):
        function.cache_clear()
    triton.backends.backends["nvidia"].compiler.hash.__wrapped__.cache_clear()
