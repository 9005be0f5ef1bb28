import pytest


@pytest.fixture
def seeded_torch():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the tensors are tiny
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
