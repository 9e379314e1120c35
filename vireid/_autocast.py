"""Escaping a caller's mixed precision."""

import torch


def autocast_off(tensor: torch.Tensor) -> torch.autocast:
    """A context in which work on ``tensor``'s device keeps the types that it is given."""
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)
