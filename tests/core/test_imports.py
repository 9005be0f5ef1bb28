"""The core's import hook."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

import pytest

from gpuguard._core import imports


@pytest.fixture
def package(tmp_path, monkeypatch):
    """`package({"name.py": source})` makes `hooked` importable. Its modules can append to `sys.hooked_log`."""
    for table in ("_before", "_after", "_rescues"):
        monkeypatch.setattr(imports, table, {})
    monkeypatch.setattr(sys, "hooked_log", [], raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    def make(files):
        (tmp_path / "hooked").mkdir()
        for name, source in {"__init__.py": "", **files}.items():
            (tmp_path / "hooked" / name).write_text(f"import sys\n{source}")
        importlib.invalidate_caches()
        return sys.hooked_log

    yield make
    for name in [name for name in sys.modules if name.startswith("hooked")]:
        del sys.modules[name]


def test_hooks_run_once_around_the_module_and_a_probe_runs_none(package):
    log = package({"__init__.py": "sys.hooked_log.append('module')"})
    imports.before_import("hooked", lambda: log.append("before"))
    imports.after_import("hooked", lambda module: log.append(module.__name__))
    assert importlib.util.find_spec("hooked").origin.endswith("__init__.py")
    assert log == []
    module = importlib.reload(importlib.import_module("hooked"))
    assert log == ["before", "module", "hooked", "module"]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_for_an_imported_module_only_the_after_hook_runs(package):
    log = package({})
    module = importlib.import_module("hooked")
    imports.before_import("hooked", lambda: log.append("before"))
    imports.after_import("hooked", log.append)
    assert log == [module]


def test_a_before_hook_may_add_another(package):
    log = package({})
    imports.before_import("hooked", lambda: imports.before_import("hooked", lambda: log.append("added")))
    importlib.import_module("hooked")
    assert log == ["added"]


def test_a_hook_before_a_probe_runs_once_and_can_change_its_answer(package, monkeypatch):
    log = package({})
    monkeypatch.setattr(importlib.util, "_find_spec", importlib.util._find_spec)  # to have it put back
    imports.before_look_up(["hooked"], lambda: log.append("probe"))
    assert all(map(importlib.util.find_spec, ("this", "hooked", "hooked")))
    assert log == ["probe"]
    imports.before_look_up(["hooked"], lambda: setattr(importlib.util, "_find_spec", lambda name, path: None))
    assert importlib.util.find_spec("hooked") is None


def test_an_absent_module_stays_absent(package):
    imports.on_import_error("hooked", lambda failure: ModuleType("hooked"))
    assert importlib.util.find_spec("hooked") is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("hooked")


def test_an_error_stands_unless_rescued_and_the_after_hook_waits_for_success(package):
    log = package({"__init__.py": "assert sys.hooked_log, 'not yet'"})
    imports.on_import_error("hooked", lambda failure: log.append(type(failure.error)))
    imports.after_import("hooked", lambda module: log.append("after"))
    with pytest.raises(AssertionError, match="not yet"):
        importlib.import_module("hooked")
    assert "hooked" not in sys.modules
    importlib.import_module("hooked")
    assert log == [AssertionError, "after"]


def test_a_rescue_can_run_the_module_again(package):
    log = package({"__init__.py": "value = sys.hooked_log[0]"})
    imports.on_import_error("hooked", lambda failure: failure.run_again())
    imports.on_import_error("hooked", lambda failure: log.append(3) or failure.run_again())
    assert importlib.import_module("hooked").value == 3


def test_a_stand_in_replaces_a_compiled_module_that_does_not_load(package):
    log = package({f"native{importlib.machinery.EXTENSION_SUFFIXES[0]}": ""})
    stand_in = ModuleType("hooked.native")
    imports.on_import_error("hooked.native", lambda failure: log.append(failure.module) or stand_in)
    assert importlib.import_module("hooked.native") is sys.modules["hooked"].native is stand_in
    assert log == [None]


def test_a_star_watches_submodules_from_the_innermost_outwards(package):
    log = package({"__init__.py": "from . import outer", "outer.py": "from . import inner", "inner.py": "1 / 0"})
    imports.on_import_error("hooked.*", lambda failure: log.append(failure.name))
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("hooked")
    assert log == ["hooked.inner", "hooked.outer"]


def test_an_interrupt_is_no_failure(package):
    package({"__init__.py": "raise KeyboardInterrupt"})
    imports.on_import_error("hooked", lambda failure: ModuleType("hooked"))
    with pytest.raises(KeyboardInterrupt):
        importlib.import_module("hooked")


def test_another_hook_that_asks_every_finder(package, monkeypatch):
    class Delegating:
        is_busy = False

        def find_spec(self, name, path, target=None):
            if not self.is_busy:
                self.is_busy = True
                try:
                    return importlib.util.find_spec(name)
                finally:
                    self.is_busy = False
            return None

    log = package({})
    imports.after_import("hooked", log.append)
    monkeypatch.setattr(sys, "meta_path", [imports._finder, Delegating(), *sys.meta_path])
    assert [importlib.import_module("hooked")] == log


def test_hidden_modules_come_back(package):
    package({})
    module = importlib.import_module("hooked")
    with imports.hidden("hooked", "hooked_never"):
        assert importlib.util.find_spec("hooked") is None
        with pytest.raises(ImportError):
            importlib.import_module("hooked")
    assert sys.modules["hooked"] is module
    assert "hooked_never" not in sys.modules
