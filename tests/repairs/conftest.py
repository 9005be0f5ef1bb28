import sys

import pytest


@pytest.fixture(scope="session")
def mounts(machine):
    if sys.platform != "linux" or not machine().run("repairs_support:keep_mounts_to_this_process").value:
        pytest.skip("needs a mount namespace of its own")
