"""Small installs for the tests: real files, real metadata, and libraries that the real loader accepts or refuses."""

import subprocess
import sys
import textwrap

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="builds ELF libraries")
ALONE = {"GPUGUARD_DISABLE": "device,sdpa,compile,extensions"}  # those guards need the real torch
ABSENT_FROM_TORCH = "_ZN3c108NoSuchFn4callEv"


def write(site, files):
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(textwrap.dedent(text))
    return site


def install(site, name, version, files=None, requires=()):
    """Write the files, and record all that is in the package's folder."""
    module = name.replace("-", "_")
    write(site, {f"{module}/__init__.py": "", **(files or {})})
    header = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    record = (f"{path.relative_to(site).as_posix()},," for path in (site / module).rglob("*.*"))
    folder = f"{module}-{version}.dist-info"
    return write(site, {f"{folder}/METADATA": "\n".join(header) + "\n\n", f"{folder}/RECORD": "\n".join(record)})


def build(path, defines=(), calls=(), links=(), rpath=None, runpath=None, source=""):
    """Compile a shared library whose soname is its file's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source += "".join(f"int {name}(void) {{ return 7; }}" for name in defines)
    source += "".join(f"int {name}(void); int use_{n}(void) {{ return {name}(); }}" for n, name in enumerate(calls))
    command = ["gcc", "-shared", "-fPIC", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed", *links, "-xc", "-"]
    if rpath or runpath:
        command.append(f"-Wl,--{'disable' if rpath else 'enable'}-new-dtags,-rpath,{rpath or runpath}")
    subprocess.run(command, input=source.encode(), check=True)
    return path


def small_torch(site, version="2.5.1+cu124"):
    """It imports at once. As in the real one, torch has an RPATH, and cuSPARSE finds nvJitLink by a RUNPATH."""
    nvidia = site / "nvidia"
    jitlink = build(nvidia / "nvjitlink/lib/libnvJitLink.so.12", ["link_12_1", "link_12_4"])
    sparse = nvidia / "cusparse/lib/libcusparse.so.12"
    build(sparse, calls=["link_12_4"], links=[jitlink], runpath="$ORIGIN/../../nvjitlink/lib")
    build(nvidia / "cudnn/lib/libcudnn_ops.so.9", ["ops_9_10"])
    cudnn = build(nvidia / "cudnn/lib/libcudnn.so.9", runpath="$ORIGIN")
    folders = "$ORIGIN/../../nvidia/cusparse/lib:$ORIGIN/../../nvidia/cudnn/lib"
    build(site / "torch/lib/libtorch_cuda.so", links=[sparse, cudnn], rpath=folders)
    build(site / "torch/lib/libc10.so", ["_ZN3c105Error4whatEv"])
    source = "class version: cuda = None"  # the simulator then leaves it alone
    loading = f"import ctypes\nctypes.CDLL(__path__[0] + '/lib/libtorch_cuda.so')\n{source}"
    files = {"torch/__init__.py": loading, "torch/version.py": f"__version__ = '{version}'\ncuda = '12.4'\n"}
    return install(site, "torch", version.partition("+")[0], files)


def extension(site, name, symbol=ABSENT_FROM_TORCH, requires=("torch",), before=""):
    """A package that loads a library of its own, which needs this symbol of torch's."""
    libraries = site / "torch" / "lib"
    build(site / name / "_C.so", calls=[symbol], links=[libraries / "libc10.so"], rpath=libraries)
    source = f"import ctypes\n{before}\nctypes.CDLL(__path__[0] + '/_C.so')\n"
    return install(site, name, "1.2.0", {f"{name}/__init__.py": source}, requires)
