"""The scripts as a package: `from nanoanalogy import probe, train`.

A script says `import model`, so that it runs from a clone. Inside the package that must mean
nanoanalogy.model, and never a model.py of the user's. So our modules, and no others, are loaded
with an `import` that looks here first.
"""

import builtins
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PROJECT_MODULES = {module.name for module in pkgutil.iter_modules(__path__)}


def _import_project_first(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    if level == 0 and name.partition(".")[0] in _PROJECT_MODULES:
        globals, level = {"__package__": __name__}, 1  # as if it were `from . import name`
    return __import__(name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_project_first}
        super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
