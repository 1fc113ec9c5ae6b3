"""Look into a user's modules and objects without running any of their code.

`getattr`, `vars` and `isinstance` can all run such code. They make a lazy module load, and a proxy
object may respond by raising an error or by reporting another class. Use the functions here
instead, and test a type with `issubclass(type(value), ...)`.
"""

import contextlib
import sys
from collections.abc import Mapping
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, TypeGuard

# These read `cls.__mro__` and `cls.__dict__` through the descriptors of `type` itself, which
# bypasses anything that a metaclass overrides.
_mro_of = vars(type)["__mro__"].__get__
_class_dict_of = vars(type)["__dict__"].__get__


def namespace_of(value: object) -> Mapping[str, Any]:
    """Return an object's real `__dict__`, or an empty mapping if it has none."""
    if type(value) is ModuleType:  # This shortcut matters, since a process has thousands of them.
        return value.__dict__
    for base in _mro_of(type(value)):
        descriptor = _class_dict_of(base).get("__dict__")
        # Only these two built-in kinds of descriptor are safe. A property would run user code.
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
            # A proxy that is written in C may forward even this access, and raise.
            with contextlib.suppress(Exception):
                namespace: Mapping[str, Any] = descriptor.__get__(value)
                return namespace
    return {}


def is_module(value: object) -> TypeGuard[ModuleType]:
    """Return whether an object really is a module, whatever its `__class__` reports."""
    return issubclass(type(value), ModuleType)


def string_attribute(value: object, name: str) -> str:
    """Return an attribute such as `__file__`, or "" if the object holds no string of that name."""
    attribute = namespace_of(value).get(name)
    return attribute if type(attribute) is str else ""


def loaded_modules() -> dict[str, ModuleType]:
    """Return the modules in `sys.modules` by name, leaving out any other objects stored there."""
    return {name: module for name, module in list(sys.modules.items()) if is_module(module)}
