"""The diagnosis travels with an error that the application catches and shows, or that ends a child."""

import pytest

pytestmark = pytest.mark.stack  # each Python formats errors in its own way

HEADING = "[gpuguard] extension-abi-mismatch: "
PRELUDE = """
import gpuguard, logging, multiprocessing, sys, traceback
from concurrent.futures import ProcessPoolExecutor
gpuguard.install()
def fail():
    raise ImportError("/app/_C.so: undefined symbol: _ZN3c104cuda9SetDeviceEi")
"""


@pytest.fixture
def run(machine):
    def run(program):
        computer = machine()
        (computer.scratch / "app.py").write_text(f"{PRELUDE}\nif __name__ == '__main__':\n    {program}")
        return computer.python("app.py", check=False)

    return run


def caught(handler, attempt="fail()"):
    return f"try: {attempt}\n    except Exception as error: {handler}"


@pytest.mark.parametrize(
    "handler",
    [
        "logging.exception('a node failed')",
        "logging.error(traceback.format_exc())",
        "print(*traceback.format_exception(type(error), error, None))",
        "traceback.print_exc(file=sys.stdout)",
        "logging.error('a node failed: %s', error)",
    ],
)
def test_an_error_that_is_shown_carries_its_diagnosis_once(run, handler):
    outcome = run(caught(handler))
    assert outcome.output.count(HEADING) == 1, outcome.output
    assert outcome.output.index("undefined symbol") < outcome.output.index(HEADING)
    assert (outcome.status, outcome.actions) == (0, {("extension-abi-mismatch", "raised")})


@pytest.mark.parametrize(
    "handler",
    [
        "pass",
        "logging.debug('optional', exc_info=True)",
        "logging.warning('optional: %s', error)",
        "logging.error('something else')",
        "type('Holder', (), {'__del__': lambda self: fail()})()",
        "gpuguard.configure(mode='off'); traceback.print_exc()",
    ],
)
def test_a_probe_stays_silent(run, handler):
    outcome = run(caught(handler))
    assert (outcome.status, outcome.is_silent) == (0, True), outcome.output


def test_a_library_that_keeps_the_texts_of_its_attempts_is_no_event(run):
    library = "import __main__ as app, traceback\ntry: app.fail()\nexcept ImportError: kept = traceback.format_exc()"
    outcome = run(f"open('codec.py', 'w').write({library!r}); import codec")
    assert (outcome.status, outcome.is_silent) == (0, True), outcome.output


def test_an_ordinary_error_is_shown_as_ever_and_loads_no_catalogue_entries(run):
    outcome = run(caught("logging.exception('x'); print('gpuguard._diagnosis.catalogue' in sys.modules)", "{}['key']"))
    assert (outcome.is_silent, set(outcome.output.splitlines()[-2:])) == (True, {"KeyError: 'key'", "False"})


def test_an_error_that_was_formatted_for_a_file_is_still_explained_when_it_ends_the_job(run):
    assert run(caught("traceback.format_exc(); raise")).output.count(HEADING) == 1


@pytest.mark.parametrize(
    "program",
    [
        "child = multiprocessing.get_context('spawn').Process(target=fail); child.start(); child.join()",
        "multiprocessing.Pool(1).apply(fail)",
        "ProcessPoolExecutor(1).submit(fail).result()",
    ],
)
def test_an_error_that_ends_a_child_is_explained_once(run, program):
    output = run(program).output
    assert output.count(HEADING) == 1, output
