import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers the sizes and back ends that a function has met, and limits how often it compiles one."""
    torch.compiler.reset()
