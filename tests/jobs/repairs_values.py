"""The values of kernels that were compiled round a toolchain that does not fit."""

from gpuguard._integrations.triton import toolchain_repair
from tests.jobs import checked_kernels, checked_models


def prepare(by_driver):
    """A test cannot remove the toolkits that this computer happens to have."""
    if by_driver:
        toolchain_repair.other_assemblers = tuple


def kernels(ptx_arch, by_driver):
    prepare(by_driver)
    return checked_kernels.run_compiled(checked_kernels.checks_for(ptx_arch))


def model(by_driver):
    prepare(by_driver)
    return checked_models.a_training_step()
