"""How many ranks share this machine's memory and disk."""

import os
import re

import torch
import torch.distributed as dist

from .._torch_distributed import is_running

# Those of torchrun, Open MPI, MPICH and Slurm, which writes uneven nodes as "4(x2),3".
_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def ranks_on_node() -> int:
    """It never communicates, since the other ranks need not be asking."""
    for name in _VARIABLES:
        if counts := re.findall(r"(?:^|,)\s*([0-9]+)", os.environ.get(name, "")):
            return max(1, *map(int, counts))
    if not is_running():
        return 1
    # With no launcher to say otherwise, the ranks were spawned here, one for each GPU.
    return min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
