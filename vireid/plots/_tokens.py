"""Putting a transformer's tokens back where their patches were."""

from collections.abc import Collection, Iterator

from vireid._checks import check_count

Size = tuple[int, int]
USUAL_PATCHES, LARGEST_PATCH = (4, 8, 14, 16, 32), 64
MOST_LEADING_TOKENS = 9  # A class token and eight registers.


def token_grid(tokens: int, picture_sizes: Collection[Size], given: Size | None) -> Size:
    """The rows and columns of patches that the last of ``tokens`` tokens stand for."""
    if given is not None:
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise ValueError(f"grid must be (rows, columns), got {given!r}")
        for side in given:
            check_count("each side of grid", side)
        if given[0] * given[1] > tokens:
            raise ValueError(f"grid must have at most {tokens} patches, one a token; got {given}")
        return given
    grids = {next(_fitting_grids(tokens, size), None) for size in picture_sizes}
    if len(grids) > 1 or (grid := grids.pop()) is None:
        sizes = ", ".join(f"{height}×{width}" for height, width in sorted(picture_sizes)[:3])
        raise ValueError(
            f"maps must have a token for each patch, after at most {MOST_LEADING_TOKENS} others, "
            f"but no one grid fits {tokens} tokens to pictures of {sizes}; give the images at the "
            "size that the network saw, or grid=(rows, columns)"
        )
    return grid


def _fitting_grids(tokens: int, size: Size) -> Iterator[Size]:
    """Likeliest first. A network pads what its patches do not divide, as Swin does, or drops it."""
    height, width = size
    padded = [(-(-height // patch), -(-width // patch)) for patch in USUAL_PATCHES]
    yield from (grid for grid in padded if grid[0] * grid[1] == tokens)
    usual = [(height // patch, width // patch) for patch in USUAL_PATCHES]
    others = [(height // patch, width // patch) for patch in range(1, LARGEST_PATCH + 1)]
    for rows, columns in usual + padded + others:
        if rows * columns and 0 <= tokens - rows * columns <= MOST_LEADING_TOKENS:
            yield rows, columns
