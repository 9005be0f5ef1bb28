"""Small wheels and conda packages with the names, versions and layout of the real ones."""

import base64
import hashlib
import io
import json
import sys
import tarfile
import zipfile

from gpuguard._compat.builds import published, release_of

WINDOWS = sys.platform == "win32"
PLATFORM = "windows" if WINDOWS else "linux"
TRITON = "triton-windows" if WINDOWS else "triton"
LIBRARY = b"\x7fELF".ljust(64, b"\0")  # a header that promises nothing more


def write_wheel(folder, name, version, files, requires=(), scripts=(), python=">=3"):
    stem = f"{name.replace('-', '_')}-{version}"
    headers = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        f"Requires-Python: {python}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    files = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join(headers) + "\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/entry_points.txt": "\n".join(["[console_scripts]", *scripts]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    path, record = folder / f"{stem}-py3-none-any.whl", [f"{stem}.dist-info/RECORD,,"]
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            archive.writestr(member, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{member},sha256={digest},{len(data)}")
        archive.writestr(f"{stem}.dist-info/RECORD", "\n".join(record))
    return path


def torch_files(build, source=""):
    """`build` is what torch/version.py says, such as "2.8.0+cu128"."""
    real = next((each for each in published(PLATFORM) if str(each) == build), None)
    return {
        "torch/__init__.py": f"from .version import __version__\n{source}",
        "torch/version.py": f"__version__ = '{build}'\ncuda = {repr(str(real.cuda)) if real else None}\n",
        "torch/include/ATen/cuda/CUDAConfig.h": " ".join(f"code={target}" for target in real.targets) if real else "",
        "torch/lib/libc10.so": LIBRARY,
        f"torch/only_in_{build.replace('.', '_').replace('+', '_')}/__init__.py": "",
    }


def torch(folder, build, *, is_plain=False, source="", requires=(), files=None):
    """With the Triton and the CUDA library that it requires."""
    release, cuda = release_of(build), build.partition("+cu")[2][:2]
    requires = list(requires)
    if cuda and not WINDOWS:
        requires += [f"triton=={release.triton}", f"nvidia-cudnn-cu{cuda}=={release.torch}"]
        triton(folder, release.triton)
        cudnn = {"nvidia/__init__.py": "", "nvidia/cudnn/lib/libcudnn.so.9": f"{cuda} {release.torch}"}
        write_wheel(folder, f"nvidia-cudnn-cu{cuda}", release.torch, cudnn)
    version, files = release.torch if is_plain else build, torch_files(build, source) | (files or {})
    return write_wheel(folder, "torch", version, files, requires, ["torchrun = torch:main"])


def triton(folder, version):
    files = {"triton/__init__.py": f"__version__ = '{version}'\n", "triton/_C/libtriton.so": LIBRARY}
    return write_wheel(folder, TRITON, version, files)


def companion(folder, name, build, *, is_plain=False):
    release, variant = release_of(build), build.partition("+")[2]
    version = release.companions[name] + ("" if is_plain else f"+{variant}")
    files = {f"{name}/__init__.py": f"built_for = '{build}'\n"}
    if name == "xformers":
        facts = {"version": {"torch": build}, "env": {"TORCH_CUDA_ARCH_LIST": "7.5 8.0+PTX"}}
        files["xformers/cpp_lib.json"] = json.dumps(facts)
    return write_wheel(folder, name, version, files, [f"torch=={release.torch}"])


def stack(folder, build, *companions, is_plain=False, **options):
    wheels = [torch(folder, build, is_plain=is_plain, **options)]
    wheels += [triton(folder, f"{release_of(build).triton_windows}.0")] if WINDOWS else []
    return wheels + [companion(folder, name, build, is_plain=is_plain or name == "xformers") for name in companions]


def write_index(folder):
    """Give a folder of wheels the pages of a simple index."""
    wheels = sorted(folder.glob("*.whl"))
    for stem in {wheel.name.partition("-")[0] for wheel in wheels}:
        own = (wheel.name for wheel in wheels if wheel.name.startswith(f"{stem}-"))
        page = folder / stem.replace("_", "-") / "index.html"
        page.parent.mkdir(exist_ok=True)
        page.write_text("".join(f'<a href="../{name.replace("+", "%2B")}">{name}</a>' for name in own))


def conda_pytorch(box, build, variant, **fields):
    """For `write_conda_channel`. Conda's torch has no local version."""
    version, files = build.partition("+")[0], torch_files(build)
    files["torch/version.py"] = files["torch/version.py"].replace(build, version)
    info = {"METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n", "INSTALLER": "conda", "RECORD": ""}
    files |= {f"torch-{version}.dist-info/{name}": text for name, text in info.items()}
    files = {f"{box.site.relative_to(box.home)}/{path}": content for path, content in files.items()}
    return "pytorch", version, "{}_py{}{}_0".format(variant, *sys.version_info), files, fields


def write_conda_channel(folder, packages):
    """Each package is a name, a version, a build string, its files and more fields of its index.json."""
    listed = {}
    for subdir in ("noarch", "linux-64"):
        (folder / subdir).mkdir(parents=True)
    for name, version, build, files, fields in packages:
        index = {"name": name, "version": version, "build": build, "build_number": 0, "depends": [], **fields}
        paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(files[path])} for path in files]
        info = {"index.json": json.dumps(index), "paths.json": json.dumps({"paths": paths, "paths_version": 1})}
        path = folder / "linux-64" / f"{name}-{version}-{build}.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member, content in {**files, **{f"info/{key}": text for key, text in info.items()}}.items():
                data, entry = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(member)
                entry.size, entry.mtime = len(data), 10 * len(listed)  # or an earlier build's bytecode would serve
                archive.addfile(entry, io.BytesIO(data))
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        listed[path.name] = {**index, "subdir": "linux-64", "sha256": sha256, "size": path.stat().st_size}
    for subdir, found in (("noarch", {}), ("linux-64", listed)):
        (folder / subdir / "repodata.json").write_text(json.dumps({"info": {"subdir": subdir}, "packages": found}))
