"""Networks of layers that run across ranks, built with TensorRT's calls."""

from distops.network.builder import Network
from distops.network.engine import Engine
from distops.network.handles import Layer, Tensor

__all__ = ["Engine", "Layer", "Network", "Tensor"]
