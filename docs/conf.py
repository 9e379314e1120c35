from typing import Any

import vireid

project = "vireid"
author = "The vireid maintainers"
copyright = f"2027, {author}"
release = vireid.__version__

extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = "vireid"

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
# The docstrings give shapes and types; array annotations are unreadable.
autodoc_typehints = "none"
napoleon_use_ivar = True
python_use_unqualified_type_names = True


def skip_tuple_field(app: Any, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """A named tuple's docstring already describes its fields."""
    return type(member).__name__ == "_tuplegetter" or None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", skip_tuple_field)
