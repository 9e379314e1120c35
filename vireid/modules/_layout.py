"""Maps and tokens, seen as one layout."""

from torch import Tensor

from vireid._checks import check_type


def as_map(name: str, features: Tensor, channels: int | None = None) -> Tensor:
    """View (B, N, C) tokens as a (B, C, N, 1) map; a map is returned as it is."""
    check_type(name, features, Tensor)
    maps = features.mT.unsqueeze(-1) if features.ndim == 3 else features
    if maps.ndim != 4 or channels not in (None, maps.shape[1]):
        width = channels or "C"
        raise ValueError(
            f"{name} must have shape (B, {width}, H, W) or (B, N, {width}), "
            f"got {tuple(features.shape)}"
        )
    return maps


def like(maps: Tensor, original: Tensor) -> Tensor:
    """Undo :func:`as_map`."""
    return maps.squeeze(-1).mT if original.ndim == 3 else maps


def paired_maps(
    shape: Tensor, appearance: Tensor, channels: int, appearance_channels: int
) -> tuple[Tensor, Tensor]:
    """Both inputs as maps, which must cover the same images and positions."""
    first = as_map("shape_map", shape, channels)
    second = as_map("appearance_map", appearance, appearance_channels)
    if first.shape[0] != second.shape[0] or first.shape[2:] != second.shape[2:]:
        raise ValueError(
            "shape_map and appearance_map must have the same batch size and positions, "
            f"got {tuple(shape.shape)} and {tuple(appearance.shape)}"
        )
    return first, second
