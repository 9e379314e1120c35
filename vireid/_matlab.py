"""MATLAB files."""

from pathlib import Path

import numpy as np

from vireid._files import StrPath


def read_mat(path: StrPath, *required: str) -> dict[str, np.ndarray]:
    """The variables of a .mat file, which must include ``required``."""
    from scipy.io import loadmat  # Slow to import, and seldom needed.

    with Path(path).open("rb") as file:
        try:
            content = loadmat(file)
        except NotImplementedError as error:
            raise ValueError(f"{path} is a MATLAB 7.3 file; save it again with -v7") from error
        except Exception as error:  # SciPy reports damage with a dozen exception types.
            raise ValueError(f"{path} is not a whole MATLAB file ({error})") from error
    variables = {name: value for name, value in content.items() if not name.startswith("__")}
    require_variables(path, variables, *required)
    return variables


def require_variables(path: StrPath, variables: dict[str, np.ndarray], *required: str) -> None:
    """Name whichever of ``required`` the file lacks."""
    if missing := [name for name in required if name not in variables]:
        raise ValueError(
            f"{path} lacks {', '.join(missing)}; it holds {', '.join(variables) or 'nothing'}"
        )
