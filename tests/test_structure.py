"""No package imports another's private module, and no files import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("vireid/**/*.py")
}


def imported_by(module):
    """The full name of all that it imports from the library, inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (start + alias.name for alias in node.names)
            yield from (name for name in names if name.startswith("vireid"))


def test_what_is_private_is_imported_only_within_its_package():
    for module in FILES:
        for name in imported_by(module):
            parts = name.replace("vireid._utils", "vireid.shared").split(".")
            for depth, part in enumerate(parts):
                if part.startswith("_") and part != "__version__":
                    assert f"{module}.".startswith(".".join([*parts[:depth], ""])), (module, name)


def test_no_files_import_each_other():
    def file_of(name):
        return name if name in FILES else name.rpartition(".")[0]

    graph = {module: set(map(file_of, imported_by(module))) - {module} for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES) > 50


def test_what_packages_share_imports_no_package():
    for module in filter(lambda name: name.startswith("vireid._utils"), FILES):
        assert all(name.startswith("vireid._utils") for name in imported_by(module)), module
