"""Telling library code, which may be sped up, from a user's own, which must run as written."""

from torch import nn

LIBRARIES = ("torch", "torchvision", "timm", "vireid")


def is_library_code(model: nn.Module) -> bool:
    """Other code may take views that channels-last maps refuse, or reach into its layers."""
    layers = (layer for name, layer in model.named_modules() if ".metric." not in f"{name}.")
    code = (each for layer in layers for each in (type(layer), layer.forward))
    return all(str(getattr(each, "__module__", "")).split(".")[0] in LIBRARIES for each in code)


def is_untouched(module: nn.Module, deep: bool = True) -> bool:
    """Whether calling it runs its class's code and nothing else."""
    return not any(
        layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        for layer in (module.modules() if deep else [module])
    )
