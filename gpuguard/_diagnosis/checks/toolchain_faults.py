"""The diagnosis of a toolchain that does not fit. A healthy job never loads this module, or the catalogue."""

import sysconfig
from pathlib import Path

from gpuguard._compat import toolkits
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Install, SetVariable
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.commands import this_shell
from gpuguard._machine.programs import executable
from gpuguard._machine.ptxas import other_assemblers

from .toolchain import Toolchain, find_mismatch


def check_toolchain(chain: Toolchain) -> Diagnosis | None:
    if (fault := find_mismatch(chain)) is None:
        return None
    return describe(
        fault[0],
        summary=fault[1],
        fix=_name_another_ptxas(chain),
        triton=chain.triton.version,
        trial=chain.why_gpu_is_unknown,
        ptxas=chain.ptxas.path if chain.ptxas else chain.ptxas_error,
        driver=chain.driver and chain.driver.version,
    )


def _name_another_ptxas(chain: Toolchain) -> str | None:
    """The commands after which Triton works with no guard, where a ptxas is all that it lacks."""
    if chain.why_gpu_is_unknown:
        return None
    variable = chain.triton.ptxas_variable
    for ptxas in other_assemblers():
        if chain.fits(ptxas) and chain.triton_handles(ptxas.cuda, ptxas.newest_ptx):
            return this_shell().fix(SetVariable(variable, str(ptxas.path)))
    first, last = toolkits.first_toolkit(chain.arch), toolkits.last_toolkit(chain.arch)
    for wheel in toolkits.load_table("toolkits")["ptxas_wheels"]:
        cuda = Release.parse(wheel["cuda"])
        knows_gpu = first is not None and first <= cuda <= (last or cuda)
        if knows_gpu and chain.driver_loads(cuda) and chain.triton_handles(cuda, toolkits.newest_ptx_for_driver(cuda)):
            path = Path(sysconfig.get_path("purelib"), wheel["folder"], executable("ptxas"))
            return this_shell().fix(Install((wheel["requirement"],)), SetVariable(variable, str(path)))
    return None
