"""Real pip and uv against local indexes: an error is no absent wheel, and their own settings count."""

import base64
import contextlib
import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from gpuguard._compat.wheels import Wheel
from gpuguard._fix.installers import Pip, Uv
from gpuguard._fix.output import FixError
from gpuguard._fix.sources import Sources
from tests.fix import wheels
from tests.fix.support import MANAGERS, UV, linux_only
from tests.fix.wheels import write_index, write_wheel
from tests.support.overlays import overlay

pytestmark = linux_only
TORCH = Wheel("torch", "2.8.0", "cu128", is_tagged=True)


@pytest.fixture
def installer(request, pip, tmp_path, monkeypatch):
    """The pip that comes with this Python answers in prose, and the recent one in JSON."""
    folder = overlay("pip==25.3") if request.param == "recent pip" else pip
    for name in filter(MANAGERS.match, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.syspath_prepend(folder)
    variables = {"PYTHONPATH": f"{folder}{os.pathsep}{tmp_path}", "PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": 0}
    variables |= {"PIP_NO_CACHE_DIR": 1, "UV_NO_CACHE": 1, "UV_NO_CONFIG": 1, "UV_HTTP_RETRIES": 0}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    use_index(monkeypatch, tmp_path.as_uri())
    return Uv(Path(UV)) if request.param == "uv" else Pip()


def using(*names):
    return pytest.mark.parametrize("installer", names, indirect=True)


def use_index(monkeypatch, url):
    monkeypatch.setenv("PIP_INDEX_URL", url)
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)


@contextlib.contextmanager
def answering(folder, status_for):
    """An index on the loopback. `status_for(request)` may give an error."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(status) if (status := status_for(self)) else super().send_head()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("installer", "status"),
    [
        *(("pip", status) for status in (401, 403, 404, 503)),
        *(("recent pip", status) for status in (404, 429)),
        *(("uv", status) for status in (401, 403, 404, 429, 500)),
    ],
    indirect=["installer"],
)
def test_only_404_means_that_the_index_lacks_a_wheel(installer, status, tmp_path, monkeypatch):
    with answering(tmp_path, lambda request: status) as address:
        use_index(monkeypatch, f"http://{address}/team-404/")  # these digits in a URL are no status
        sources = Sources(installer, None)
        assert sources.find_wheel(TORCH) is None
    assert [text[:35] for text in sources.troubles()] == ["The configured index did not answer"] * (status != 404)


@using("recent pip", "uv")
def test_a_mirror_that_forbids_what_it_lacks_still_serves_what_it_has(installer, tmp_path):
    wheels.torch(tmp_path / "cu128", "2.8.0+cu128")

    def as_an_object_store(request):
        return None if os.path.exists(request.translate_path(request.path)) else 403

    with answering(tmp_path, as_an_object_store) as address:
        sources = Sources(installer, f"http://{address}")
        assert sources.find_wheel(TORCH).source.links == f"http://{address}/cu128/"
    assert sources.troubles() == []


@using("pip")
def test_a_password_from_the_keyring_is_used(installer, tmp_path, monkeypatch):
    write_wheel(tmp_path, "torch", "2.8.0", {})
    write_index(tmp_path)
    (tmp_path / "keyring.py").write_text("def get_password(url, user): return 'made-up'\n")
    monkeypatch.syspath_prepend(tmp_path)
    expected = f"Basic {base64.b64encode(b'ada:made-up').decode()}"
    with answering(tmp_path, lambda request: request.headers["Authorization"] != expected and 401) as address:
        use_index(monkeypatch, f"http://ada@{address}/")
        assert installer.has("torch==2.8.0")


@using("pip", "uv")
def test_a_yanked_or_forbidden_release_is_not_planned(installer, tmp_path, monkeypatch):
    for version in ("2.7.1", "2.8.0", "2.9.1"):
        write_wheel(tmp_path, "torch", version, {})
    write_index(tmp_path)
    page = tmp_path / "torch" / "index.html"
    page.write_text(page.read_text().replace('href="../torch-2.8.0', 'data-yanked="" href="../torch-2.8.0'))
    (file := tmp_path / "constraints.txt").write_text("torch>=2.8  # the site's rule\n")
    for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
        monkeypatch.setenv(name, str(file))
    assert [installer.has(f"torch=={version}") for version in ("2.7.1", "2.8.0", "2.9.1")] == [False, False, True]


@using("pip")
def test_required_hashes_stop_the_command_before_the_question(installer, monkeypatch):
    monkeypatch.setenv("PIP_REQUIRE_HASHES", "1")
    with pytest.raises(FixError, match="PIP_REQUIRE_HASHES=0"):
        installer.check_settings()
