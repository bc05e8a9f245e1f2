import pytest


@pytest.fixture
def one_thread():
    """More make small convolutions crawl on a busy machine, and race for which bad index an error names."""
    import torch  # Not above: the tests of the C code alone don't load it.

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
