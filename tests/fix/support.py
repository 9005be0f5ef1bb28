"""Throwaway environments for `gpuguard fix`, with real pip and uv, whose only index is a folder or a local server."""

import base64
import contextlib
import ensurepip
import functools
import hashlib
import http.server
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
import venv
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import uv

from tests.fix.wheels import WINDOWS, write_index
from tests.support.machine import NOT_INHERITED, ROOT

UV = uv.find_uv_bin()
RTX_5070, RTX_4090, P40 = "120 13020", "89 13020", "61 12040"
DEPENDENCIES = (
    "filelock",
    "markdown_it",
    "mdurl",
    "packaging",
    "pygments",
    "rich",
    "tomlkit",
    "typing_extensions",
)
MANAGERS = re.compile(r"PIP_|JPY_|MPLBACKEND|UV|CONDA|MAMBA|VIRTUAL_ENV|PYTHON|.*_PROXY$", re.IGNORECASE)
linux_only = pytest.mark.skipif(WINDOWS, reason="needs uv, which Wine 8 cannot start, or Linux itself")


def lent_modules():
    specs = filter(None, map(importlib.util.find_spec, DEPENDENCIES))
    return {spec.name: str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]) for spec in specs}


def unpack_pip(folder):
    (wheel,) = Path(ensurepip.__file__).with_name("_bundled").glob("pip-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@dataclass
class Sandbox:
    folder: Path
    gpu: str = RTX_5070
    pip: Path | None = None  # a folder that holds pip; None: uv manages the environment
    env: dict = field(default_factory=dict)

    def __post_init__(self):
        self.old, self.index, self.home = self.folder / "old", self.folder / "index", self.folder / "my app" / ".venv"
        self.index.mkdir()
        self.python = self.home / ("Scripts/python.exe" if WINDOWS else "bin/python")
        self.site = self.home / ("Lib" if WINDOWS else "lib/python{}.{}".format(*sys.version_info)) / "site-packages"
        self.make_python()
        paths = [ROOT, Path(__file__).with_name("stand_ins"), *filter(None, [self.pip])]
        (self.site / "tests.pth").write_text("\n".join([*map(str, paths), "import start_test_environment", ""]))
        if WINDOWS:  # Wine 8 aborts in CopyFile2, and shutil can do without it
            (self.site / "wine.pth").write_text("import _winapi; vars(_winapi).pop('CopyFile2', None)\n")

    def make_python(self):
        venv.create(self.home, symlinks=not WINDOWS)

    def variables(self, **more):
        env = {
            name: value for name, value in os.environ.items() if not (NOT_INHERITED.match(name) or MANAGERS.match(name))
        }
        env |= {
            "TEST_GPU": self.gpu,
            "TEST_LENT_MODULES": json.dumps(lent_modules()),
            "_GPUGUARD_RAISE_OWN_BUGS": "1",
            "CC": sys.executable,  # the doctor asks only that they exist
            "CXX": sys.executable,
            "TRITON_CACHE_DIR": r"C:\t" if WINDOWS else self.folder / "triton",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.index.as_uri(),
            "PIP_NO_CACHE_DIR": "1",
            "UV": UV,
            "UV_DEFAULT_INDEX": self.index.as_uri(),
            "UV_CACHE_DIR": self.folder / "uv cache",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_NO_SYSTEM_CONFIG": "1",
            "XDG_CONFIG_HOME": self.folder,
            "LOCALAPPDATA" if WINDOWS else "XDG_DATA_HOME": self.folder / "data",
        }
        return {name: str(value) for name, value in (env | self.env | more).items() if value is not None}

    def call(self, *command, **more):
        with self.start(*command, **more) as process:
            output, errors = process.communicate(timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def start(self, *command, options=None, **more):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **(options or {})}
        arguments, env = list(map(str, command)), self.variables(**more)
        return subprocess.Popen(arguments, env=env, cwd=self.home.parent, text=True, errors="replace", **streams)

    def succeed(self, *command, **more):
        done = self.call(*command, **more)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *wheels):
        """From a folder that the fix does not know, so that no index can bring these builds back."""
        options = ("--no-index", "--find-links", self.old)
        if WINDOWS:
            self.succeed(self.python, "-m", "pip", "install", *options, *wheels)
            return
        self.succeed(UV, "pip", "install", "--python", self.python, *options, *wheels)  # it takes a tenth of pip's time
        for installer in self.site.glob("*.dist-info/INSTALLER") if self.pip else ():
            installer.unlink()
            installer.write_text("pip\n")

    def command(self, *arguments):
        write_index(self.index)
        index = () if "--torch-index" in arguments else ("--torch-index", "none")
        return (self.python, "-m", "gpuguard", "fix", *index, *arguments)

    def fix(self, *arguments, status=0, **more):
        done = self.call(*self.command(*arguments), **more)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    def versions(self):
        return dict(path.stem.replace("_", "-").rsplit("-", 1) for path in self.site.glob("*.dist-info"))

    def snapshot(self):
        """Every file and folder of the application, but for the records and Python's own bytecode."""
        found = {}
        for parent, folders, names in os.walk(self.home.parent):
            folders[:] = (name for name in folders if name not in (".gpuguard-fix", "__pycache__"))
            for path in (Path(parent, name) for name in (*folders, *names) if name != ".lock"):
                is_read = path.is_file() and not path.is_symlink()
                found[path.relative_to(self.folder)] = is_read and hashlib.sha256(path.read_bytes()).hexdigest()
        return found

    def records(self):
        return sorted(self.home.glob(".gpuguard-fix/*/record.json"))


class Installation(Sandbox):
    """A Python that is no virtual environment."""

    def make_python(self):
        self.site.mkdir(parents=True)
        if WINDOWS:  # as Python's embeddable zip unpacks, with site turned on as portable applications do
            base = Path(sys.base_prefix)
            self.python = self.home / "python.exe"
            for path in (
                base / "python.exe",
                *base.glob("python3*.dll"),
                *base.glob("*140*.dll"),
                base / "ucrtbase.dll",
            ):
                shutil.copyfile(path, self.home / path.name)
            paths = "\n".join(map(str, (base / "Lib", base / "DLLs", ".", "import site")))
            (self.home / "python{}{}._pth".format(*sys.version_info)).write_text(paths)
            for library in ("ffi", "zlib", "libcrypto", "libssl", "libbz2", "liblzma", "libexpat"):
                for path in (*base.glob(f"{library}*.dll"), *base.glob(f"Library/bin/{library}*.dll")):
                    shutil.copyfile(path, self.home / path.name)
            return
        self.python.parent.mkdir()
        shutil.copy(Path(sys.executable).resolve(), self.python)
        standard = Path(sysconfig.get_path("stdlib"))
        for path in (*standard.parent.glob("libpython*"), *standard.iterdir()):
            if path.name not in ("site-packages", "EXTERNALLY-MANAGED"):
                (self.home / "lib" / path.relative_to(standard.parent)).symlink_to(path)
        (self.home / "include").symlink_to(Path(sys.base_prefix, "include"))
        self.env = {"PYTHONHOME": self.home, "PYTHONNOUSERSITE": "1"}


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def hanging_probe(marker):
    return f"def probe():\n import time\n open({str(marker)!r}, 'w').close()\n time.sleep(120)\n"


@contextlib.contextmanager
def serving(folder, credentials=None):
    """A private index on the loopback. While `server.stall` is set, it leaves a download of torch hanging."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            expected = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
            if self.headers.get("Authorization") != expected:
                return self.send_error(401)
            if server.stall.is_set() and re.search(r"/nvidia[^/]*\.whl", self.path):
                server.stalled.set()
                self.rfile.read(1)  # until the client has gone
                server.hung_up.set()
                return None
            return super().send_head()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.stall, server.stalled, server.hung_up = (threading.Event() for _ in range(3))
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
