"""Running pytorch-ignite's handlers and metrics, unchanged, in a loop. It needs that package."""

from fnloop.ignite._adapter import adapt

__all__ = ["adapt"]
