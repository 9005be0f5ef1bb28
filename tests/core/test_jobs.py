"""The programs in tests/jobs are all run, and say why they fail."""

import ast
import collections
import re

from tests.support.machine import ROOT

TESTS = ROOT / "tests"


def test_no_function_of_a_job_is_left_unused():
    """A scenario runs only where a test names it."""
    sources = {path: path.read_text(encoding="utf-8") for path in (*TESTS.rglob("*.py"), *ROOT.glob("benchmarks/*.py"))}
    uses = collections.Counter(word for text in sources.values() for word in re.findall(r"\w+", text))
    functions = (node for path in TESTS.glob("jobs/*.py") for node in ast.parse(sources[path]).body)
    plain = (node.name for node in functions if isinstance(node, ast.FunctionDef) and not node.decorator_list)
    assert [name for name in plain if uses[name] < 2] == []


def test_a_failed_assertion_shows_its_values(machine):
    outcome = machine().run("scenarios:fail_on_purpose", 2, check=False)
    assert "AssertionError: assert (2 + 2) == 5" in outcome.output
