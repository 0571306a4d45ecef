"""Move policy weights from a trainer into inference engines, bit for bit.

The public names are listed in `__init__.pyi`. Each loads on first use, so that `import refit` costs nothing.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any


def _read_exports() -> dict[str, tuple[str, str]]:
    """Each public name's module, and its name there."""
    exports = {}
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body:
        match statement:
            case ast.ImportFrom(module=str(module), names=names):
                exports |= {alias.name: (module, alias.name) for alias in names}
            case ast.Assign(targets=[ast.Name(id=public)], value=ast.Name(id=imported)):
                exports[public] = exports.pop(imported)
    return exports


_EXPORTS = _read_exports()
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'refit' has no attribute {name!r}")
    module, attribute = _EXPORTS[name]
    globals()[name] = value = getattr(import_module(module), attribute)
    return value


def __dir__() -> list[str]:
    return __all__
