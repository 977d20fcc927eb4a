"""Python's objects in compiled code, which must hold the GIL while it handles them.

An object is its address, and None is null. A function that fails gives null too, and leaves
Python's error set. An entry that returns null raises that error, if there is one.
"""

import ctypes
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, box, models, register_model, unbox

from bnserve_kernels.cpu.jit.compile import Emitter, PointerType, Type, inline, llvm_type, primitive
from bnserve_kernels.cpu.jit.memory import address, c_function, pointer_to, reference


class _ObjectType(PointerType):
    def __init__(self) -> None:
        super().__init__(types.uint8)
        self.name = "Object"


OBJECT = _ObjectType()
Object: TypeAlias = Annotated[Any, OBJECT]
Owned: TypeAlias = Annotated[Any, PointerType(OBJECT)]
"""The references that a call is to drop when it ends, followed by a null."""
HEADER = object.__basicsize__
"""The bytes that all objects start with. They end with the object's type."""


def _unbox(_: Type, value: Any, boxing: Any) -> Any:
    is_none = boxing.builder.icmp_unsigned("==", value, boxing.pyapi.borrow_none())
    return NativeValue(boxing.builder.select(is_none, value.type(None), value))


def _box(_: Type, value: Any, boxing: Any) -> Any:
    builder, python = boxing.builder, boxing.pyapi
    result = cgutils.alloca_once_value(builder, value)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, value)):  # noqa: SIM117
        with builder.if_then(cgutils.is_null(builder, python.err_occurred())):
            builder.store(python.make_none(), result)
    return builder.load(result)


register_model(_ObjectType)(models.PointerModel)
unbox(_ObjectType)(_unbox)
box(_ObjectType)(_box)


@primitive
def null() -> Emitter:
    return OBJECT, lambda _: llvm_type(OBJECT)(None)


def open_capsule(capsule: object, name: bytes | None) -> int:
    """Return the address that a capsule holds."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def constant(name: str, value: object) -> Callable[[], Object]:
    """Make a primitive that gives `value`. Cached code finds it again by its name."""
    symbol = f"{__name__}.{name}"
    llvmlite.binding.add_symbol(symbol, id(value))

    def emit(builder: Any, kept_alive: object = value) -> Any:
        module = builder.module
        return module.globals.get(symbol) or ir.GlobalVariable(module, ir.IntType(8), symbol)

    return primitive(lambda: (OBJECT, emit))


none, false, zero = (constant(repr(value), value) for value in (None, False, 0))
INT, FLOAT, TUPLE = (constant(kind.__name__, kind) for kind in (int, float, tuple))

has_failed = c_function("PyErr_Occurred", OBJECT)
add_reference, drop_reference = c_function("Py_IncRef"), c_function("Py_DecRef")
new_int = c_function("PyLong_FromSsize_t", OBJECT)
new_bytes = c_function("PyBytes_FromStringAndSize", OBJECT)
bytes_of = c_function("PyBytes_AsString")
as_float = c_function("PyFloat_AsDouble", types.float64)
as_int = c_function("PyNumber_AsSsize_t")
"""Takes an int and null, and clips what would overflow."""
tuple_size, tuple_item = c_function("PyTuple_Size"), c_function("PyTuple_GetItem", OBJECT)
dict_item = c_function("PyDict_GetItem", OBJECT)
call_alone = c_function("PyObject_CallNoArgs", OBJECT)
_allocate = c_function("PyType_GenericAlloc", OBJECT)
_set_attribute = c_function("PyObject_GenericSetAttr")
_vectorcall = c_function("PyObject_Vectorcall", OBJECT)


@inline
def is_exactly(value: Object, kind: Object) -> bool:
    return bool(value) and pointer_to(np.int64, value + (HEADER - 8))[0] == address(kind)


@inline
def invoke(function: Object, arguments: tuple[Object, ...]) -> Object:
    """Call a Python function, and return a new reference to its result."""
    return _vectorcall(function, pointer_to(np.uint8, reference(arguments)), len(arguments), 0)


@inline
def new_record(kind: Object, names: Object, values: tuple[Object, ...]) -> Object:
    """Make an instance of a dataclass whose slots are `names`. Its `__init__` is much slower."""
    record = _allocate(kind, 0)
    for at in range(len(values) if record else 0):
        _set_attribute(record, tuple_item(names, at), values[at] if values[at] else none())
    return record


@inline
def own(owned: Owned, value: Object) -> Object:
    """Add a new reference to `owned`, and return it."""
    end = 0
    while owned[end]:
        end += 1
    owned[end], owned[end + 1] = value, null()
    return value


@inline
def drop_all(owned: Owned) -> None:
    end = 0
    while owned[end]:
        drop_reference(owned[end])
        end += 1
