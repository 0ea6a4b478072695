"""What a user's function reads besides its arguments."""

import dis
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"

Names = Callable[[CodeType], list[str]]


def is_installed(module_name: str | None) -> bool:
    """Whether a module is a library's, and not code that the user edits."""
    name = module_name or "__main__"
    if name == "__main__":
        return False
    if name.partition(".")[0] in ("ratesim", *sys.builtin_module_names):
        return True
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or file.is_relative_to(_STANDARD_LIBRARY)


def _names(code: CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def global_names(code: CodeType) -> list[str]:
    """Those that it looks up in its module, without the names of attributes."""
    loads = (i for i in dis.get_instructions(code) if i.opname in _GLOBAL_LOADS)
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in global_names(c)]
    return list(dict.fromkeys([*(load.argval for load in loads), *inner]))


def with_members(values: list[Any], code: CodeType) -> list[Any]:
    """The values, and what the code names in those that are the user's own modules."""
    found = list(values)
    for value in found:
        if isinstance(value, ModuleType) and not is_installed(value.__name__):
            members = [vars(value)[name] for name in _names(code) if name in vars(value)]
            found += [member for member in members if not any(member is seen for seen in found)]
    return found


def globals_read(code: CodeType, namespace: dict[str, Any], names: Names = _names) -> list[Any]:
    if is_installed(namespace.get("__name__")):
        return []
    return [namespace[name] for name in names(code) if name in namespace]


def captured(function: FunctionType, names: Names = _names) -> list[Any]:
    """Its defaults, its closure and, unless it is a library's, the globals that it names."""
    values = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    code = function.__code__
    return with_members(values + globals_read(code, function.__globals__, names), code)


def methods(cls: type) -> list[FunctionType]:
    """The functions that the user wrote in a class and its bases."""
    own = [base for base in cls.__mro__ if not is_installed(base.__module__)]
    members = [member for base in own for member in vars(base).values()]
    functions = [getattr(m, "__func__", None) or getattr(m, "fget", m) for m in members]
    return [function for function in functions if isinstance(function, FunctionType)]
