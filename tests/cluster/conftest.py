import os
import shutil

import pytest
import torch
from cluster_jobs import inside, network_namespace


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As the jobs that these tests start have. Another number of threads rounds otherwise."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def offline():
    """What to put before a launcher, so that torch's look-up of its own address asks no name server."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        yield ()
        return
    with network_namespace() as namespace:
        yield inside(namespace)
