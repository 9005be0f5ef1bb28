"""The script that extends the table of builds, against an index on this machine."""

import functools
import http.server
import json
import subprocess
import sys
import threading

import pytest

from tests.support.machine import ROOT

SCRIPT, TABLE = ROOT / "scripts" / "refresh_builds.py", ROOT / "gpuguard" / "_compat" / "data" / "builds.json"
LINUX = "manylinux_2_28_x86_64"


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture
def refresh(tmp_path):
    """It gives the script's result, and the table afterwards."""
    table = tmp_path / "builds.json"
    table.write_bytes(TABLE.read_bytes())
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    command = [sys.executable, SCRIPT, "--index", f"{url}/plain/", "--torch-index", url, "--table", table]
    yield lambda: (subprocess.run(command, capture_output=True, text=True), table.read_text())
    server.shutdown()
    server.server_close()


def publish(index, name, version, *requirements, python="cp312", platform=LINUX):
    folder, file = index / name, f"{name.replace('-', '_')}-{version}-{python}-{python}-{platform}.whl"
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
    (folder / f"{file}.metadata").write_text("\n".join(lines))
    with open(folder / "index.html", "a") as page:
        print(f'<a href="{file}" data-core-metadata="true">{file}</a>', file=page)


def publish_torch(folder):
    needs = ("cuda-toolkit[cudart]==13.2.1; platform_system == 'Linux'", "triton~=4.0.1")
    for python in ("cp312", "cp316"):
        publish(folder / "plain", "torch", "3.0.0", *needs, python=python)
    publish(folder / "plain", "torch", "3.1.0rc1", *needs)
    publish(folder / "cu132", "torch", "3.0.0+cu132")


def test_a_new_release_gets_its_row_and_nothing_else_changes(refresh, tmp_path):
    before = json.loads(TABLE.read_text())
    last, plain = before["releases"][-1], tmp_path / "plain"
    publish_torch(tmp_path)
    publish(plain, "triton-windows", "4.0.0.post31", platform="win_amd64")
    publish(plain, "torchvision", last["torchvision"], f"torch=={last['torch']}")
    publish(plain, "torchvision", "1.0.0", "torch==3.0.0")
    publish(plain, "torchaudio", last["torchaudio"])
    publish(plain, "xformers", last["xformers"], "torch>=2.10")
    publish(plain, "xformers", "1.0", "torch>=2.10")

    done, text = refresh()
    assert done.returncode == 0, done.stderr
    assert json.loads(text)["releases"][-1] == last | {
        "torch": "3.0.0",
        "default": "cu132",
        "python": ["3.12", "3.16"],
        "triton": "4.0.1",
        "triton_windows": "4.0",
        "torchvision": "1.0.0",
    }
    assert [each["name"] for each in json.loads(text)["variants"] if each["last"] == "3.0"] == ["cu132"]
    changed = [line for line in text.splitlines() if line.rstrip(",") not in TABLE.read_text()]
    assert len([line for line in changed if '"date"' not in line]) == 2
    assert "get_arch_list" in done.stdout
    assert "Triton 4.0.1 is new" in done.stdout
    assert refresh()[1] == text


def test_a_release_whose_companions_are_not_out_is_named_and_left(refresh, tmp_path):
    publish_torch(tmp_path)
    done, text = refresh()
    assert (done.returncode, done.stderr) == (1, "torch 3.0.0 is left out: no xformers takes it yet.\n")
    assert text == TABLE.read_text()
