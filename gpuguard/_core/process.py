"""This process's place in a job."""

import os

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")


def rank() -> str | None:
    """The rank that torchrun, MPI, Lightning or Slurm gave this process."""
    # Slurm also numbers the only task of a plain batch job, and the launcher that torchrun's ranks descend from.
    slurm = ("SLURM_PROCID",) if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" else ()
    values = (os.environ.get(name, "") for name in (*_RANK_VARIABLES, *slurm))
    return next((value for value in values if value.isdecimal()), None)


def host_name() -> str:
    import platform

    return platform.node()
