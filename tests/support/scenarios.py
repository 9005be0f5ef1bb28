"""One test for each scenario of tests/jobs, with all of a group run in a single process."""

import functools

import pytest


def scenario_tests(module, names, **description):
    """Return a test function. The scenarios run once, together, on a machine of this description.

    An overlay may be given as the function that makes it, so that collecting the tests installs nothing.
    """

    @functools.cache
    def run_all(machine):
        overlays = [each() if callable(each) else each for each in description.get("overlays", [])]
        return machine(**description | {"overlays": overlays}).run("scenarios:run", module, names, check=False)

    @pytest.mark.xdist_group(f"{module}-{names[0]}")
    @pytest.mark.parametrize("scenario", names)
    def test(machine, scenario):
        outcome = run_all(machine)
        if outcome.status or outcome.value[scenario]:
            pytest.fail(outcome.output if outcome.status else outcome.value[scenario], pytrace=False)

    return test
