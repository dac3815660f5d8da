"""The version of nvFuser's API that the builder implements. `fusion.version()` gives fusion's own."""

from torch.torch_version import TorchVersion as NvfuserVersion

__all__ = ["NvfuserVersion", "__version__"]

__version__: str = NvfuserVersion("0.2.36")
