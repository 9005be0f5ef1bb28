"""Code is loaded from the private cache, so a folder that someone else controls is passed over."""

import os
import sys
import time

import pytest

from gpuguard._toolchain.private_cache import private_roots, trim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses modes and owners")


@pytest.fixture
def preferred(tmp_path, monkeypatch):
    for variable, name in (("XDG_CACHE_HOME", "xdg"), ("HOME", "home")):
        (tmp_path / name).mkdir(mode=0o700)
        monkeypatch.setenv(variable, str(tmp_path / name))
    return tmp_path / "xdg" / "gpuguard"


def as_a_link(root):
    root.with_name("elsewhere").mkdir(mode=0o700)
    root.symlink_to("elsewhere")


def open_to_others(root):
    root.mkdir()
    root.chmod(0o777)


def in_a_folder_where_others_can_rename_it(root):
    root.parent.chmod(0o777)


def owned_by_another_user(root):
    if os.getuid():
        pytest.skip("only root can give a folder away")
    root.mkdir(mode=0o700)
    os.chown(root, 12345, -1)


def test_the_first_place_is_taken_and_closed_to_others(preferred):
    assert next(private_roots()) == preferred
    assert preferred.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "prepare", [as_a_link, open_to_others, in_a_folder_where_others_can_rename_it, owned_by_another_user]
)
def test_an_unsafe_folder_is_passed_over(preferred, tmp_path, prepare):
    prepare(preferred)
    assert next(private_roots()) == tmp_path / "home" / ".cache" / "gpuguard"


def test_a_relative_variable_does_not_lead_to_the_working_directory(preferred, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "xdg")
    assert next(private_roots()) == tmp_path / "home" / ".cache" / "gpuguard"


def test_over_its_limit_it_loses_whole_entries_the_oldest_first_and_none_of_the_last_day(tmp_path):
    def entry(name, days):
        (folder := tmp_path / "triton311" / name).mkdir(parents=True)
        for file in (folder / "kernel.cubin", folder / "kernel.json"):
            file.write_bytes(bytes(500))
            os.utime(file, (time.time() - days * 86400,) * 2)
        return folder

    def sizes():
        return [len(list(folder.iterdir())) for folder in entries]

    entries = [entry(name, days) for name, days in {"old": 30, "older": 60, "recent": 2, "today": 0.5}.items()]
    trim(tmp_path, limit=3000)
    assert sizes() == [2, 0, 2, 2]
    trim(tmp_path, limit=0)
    assert sizes() == [2, 0, 2, 2]
    (tmp_path / "trimmed").unlink()
    trim(tmp_path, limit=0)
    assert sizes() == [0, 0, 0, 2]
