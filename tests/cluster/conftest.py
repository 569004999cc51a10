import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As the jobs that these tests start have. Another number of threads rounds otherwise."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
