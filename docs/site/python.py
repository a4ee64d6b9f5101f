"""The Python reference: a section for each name in `lensport.__all__`, which autodoc fills from its docstring."""

import inspect

import lensport


def python_reference() -> str:
    """The functions come first, since a program starts with one of them."""
    names = sorted(lensport.__all__, key=lambda name: inspect.isclass(getattr(lensport, name)))
    return "\n\n".join(f"## {name}\n\n```{{eval-rst}}\n{_directive(name)}\n```" for name in names)


def _directive(name: str) -> str:
    value = getattr(lensport, name)
    if not inspect.isclass(value):
        return f".. autofunction:: lensport.{name}"
    if issubclass(value, Exception):
        return f".. autoexception:: lensport.{name}\n   :members:"
    # The empty brackets hide the constructor: these objects come from functions and methods.
    return f".. autoclass:: lensport.{name}()\n   :members:\n   :inherited-members:"
