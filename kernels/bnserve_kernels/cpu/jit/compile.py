"""The ways in which a Python function becomes machine code, and the cache that keeps it.

`inline` code is pasted into its callers. A `native` function is compiled once, on import, and
called by name, so that its callers never optimize it again. An `entry` is called from Python.
A `primitive` emits LLVM instructions.
"""

import functools
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_origin, get_type_hints

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, registry, serialize
from numba.core.compiler import CompileResult
from numba.core.typing import templates
from numba.extending import lower_builtin

from bnserve_kernels import cache
from bnserve_kernels.cpu.jit import pipeline

Function = TypeVar("Function", bound=Callable[..., Any])
Type: TypeAlias = Any
"""A Numba type."""
Emitter: TypeAlias = tuple[Type, Callable[..., Any]]
"""A primitive's result type, and a function from (builder, *arguments) to its LLVM value."""

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "boundscheck": False, "_nrt": False}
_CPU = registry.cpu_target.target_context
TRIPLE, CPU_NAME, CPU_FEATURES = _CPU.codegen().magic_tuple()
_SCALARS = {bool: types.boolean, int: types.int64, float: types.float64, type(None): types.none}
_DISPATCHERS: list[Any] = []
"""Keeps alive the objects that own the machine code."""


class PointerType(types.CPointer):  # type: ignore[misc]
    """The Numba type of a raw pointer. Python passes a NumPy array, or None for null."""

    def __init__(self, dtype: Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


def type_of(annotation: Any) -> Type:
    """Return the Numba type of a scalar class, an `Annotated` type or a named tuple of those."""
    if get_origin(annotation) is Annotated:
        kind = annotation.__metadata__[0]
        return PointerType(numba.from_dtype(kind)) if isinstance(kind, np.dtype) else kind
    if issubclass(annotation, tuple):
        return types.BaseTuple.from_types(_annotated_types(annotation), annotation)
    return _SCALARS[annotation]


def llvm_type(numba_type: Type) -> Any:
    return _CPU.get_value_type(numba_type)


def convert(builder: Any, value: Any, source: Type, target: Type) -> Any:
    return _CPU.cast(builder, value, source, target)


def inline(function: Function) -> Function:
    """Make `function` callable from compiled code, into which it is pasted."""
    _register(function, functools.partial(_inline_call, function))
    return function


def native(function: Function) -> Function:
    """Compile `function` now, for compiled code to call by name."""
    compiled = _compile(function, no_cpython_wrapper=True)
    signature, symbol = compiled.signature, f"{function.__module__}.{function.__name__}"
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    llvmlite.binding.add_symbol(symbol, address)
    emitter = signature.return_type, functools.partial(_call, symbol, signature)
    _register(function, lambda *_: emitter, parameters=signature.args)
    return function


def entry(function: Function) -> Function:
    """Compile `function` now, for Python to call.

    The result is the machine code's own wrapper: Numba's dispatch would double a small call's cost.
    """
    return cast(Function, _compile(function).entry_point)


def callback(function: Callable[..., Any]) -> int:
    """Compile `function` now, for C to call, and return its address."""
    compiled = _compile(function, no_cpython_wrapper=True, no_cfunc_wrapper=False)
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


def primitive(define: Callable[..., Emitter]) -> Callable[..., Any]:
    """Make a function of LLVM instructions. `define` gets the types of a call's arguments."""
    _register(define, define)
    return define


def operator_for(left: type, function: Callable[..., Any], define: Callable[..., Emitter]) -> None:
    """Make `define` the meaning of `function` where its first operand is of the class `left`."""
    _register(function, lambda *args: define(*args) if isinstance(args[0], left) else None, left)


def specialized(function: Function, variants: Sequence[int]) -> Function:
    """Inline `function(variant, ...)`, with a copy in which each of `variants` is a constant.

    LLVM then drops every test of the variant from that copy. Other variants share one that tests.
    """

    def define(*parameters: Type) -> Emitter:
        return types.none, functools.partial(
            _switch, _inline_call(function, *parameters)[1], variants
        )

    return cast(Function, primitive(define))


def _switch(emit: Callable[..., Any], variants: Sequence[int], builder: Any, *values: Any) -> None:
    # Each copy is a function of its own, since LLVM is slow on one that is large.
    prototype = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    general, done = builder.append_basic_block(), builder.append_basic_block()
    switch = builder.switch(values[0], general)
    for variant in (None, *variants):
        copy = ir.Function(builder.module, prototype, builder.module.get_unique_name("variant"))
        copy.linkage = "internal"
        copy.attributes.add("noinline")
        body = ir.IRBuilder(copy.append_basic_block())
        emit(body, copy.args[0] if variant is None else values[0].type(variant), *copy.args[1:])
        body.ret_void()
        builder.position_at_end(general if variant is None else builder.append_basic_block())
        if variant is not None:
            switch.add_case(variant, builder.block)
        builder.call(copy, values)
        builder.branch(done)
    builder.position_at_end(done)


def _register(
    function: Callable[..., Any],
    define: Callable[..., Emitter | None],
    *leading: type,
    parameters: Sequence[Type] = (),
) -> None:
    class Typing(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, args: Sequence[Type], _: object) -> Any:
            args = parameters or [types.unliteral(arg) for arg in args]
            emitter = define(*args)
            return emitter and templates.signature(emitter[0], *args)

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        value = cast(Emitter, define(*signature.args))[1](builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else value

    templates.infer_global(function, types.Function(Typing))
    lower_builtin(function, *leading, types.VarArg(types.Any))(lower)


@functools.cache
def _inline_call(function: Callable[..., Any], *parameters: Type) -> Emitter:
    compiled = pipeline.compile_inline(function, parameters)

    def emit(builder: Any, *values: Any) -> Any:
        _CPU.add_linking_libs([compiled.library])
        return _call(compiled.fndesc.llvm_func_name, compiled.signature, builder, *values)

    return compiled.signature.return_type, emit


def _call(symbol: str, signature: Any, builder: Any, *values: Any) -> Any:
    result, parameters = signature.return_type, signature.args
    prototype = _CPU.call_conv.get_function_type(result, parameters)
    callee = cgutils.get_or_insert_function(builder.module, prototype, symbol)
    return _CPU.call_conv.call_function(builder, callee, result, parameters, values)[1]


def _annotated_types(annotated: Any) -> list[Type]:
    return [type_of(hint) for hint in get_type_hints(annotated, include_extras=True).values()]


def _compile(function: Callable[..., Any], **options: bool) -> Any:
    """Compile `function` for its annotated types, or load it from the cache."""
    *parameters, result = _annotated_types(function)
    # The folder's name covers this back end's sources, and the CUDA one has host code too.
    source = zlib.crc32(Path(function.__code__.co_filename).read_bytes())
    path = cache_folder() / f"{function.__module__}.{function.__name__}.{source:x}.nbc"
    dispatcher = numba.njit(**_OPTIONS | options, pipeline_class=pipeline.Compiler)(function)
    dispatcher._cache = _Cache(path)
    with cache.lock_if_missing(path):
        dispatcher.compile(result(*parameters))
    _DISPATCHERS.append(dispatcher)
    return dispatcher.overloads[tuple(parameters)]


@functools.cache
def cache_folder() -> Path:
    toolchain = sys.version, numba.__version__, TRIPLE, CPU_NAME, CPU_FEATURES
    return cache.folder_for(Path(__file__).parents[1], *toolchain)


class _Cache(caching.NullCache):  # type: ignore[misc]
    """Keeps a function in one checksummed file. Numba's own cache would load a damaged one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, signature: Any, context: Any) -> Any:
        data = cache.read(self._path)
        return CompileResult._rebuild(context, *pickle.loads(data)) if data else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # Addresses hold in one process only.
            cache.write(self._path, serialize.dumps(compiled._reduce()))
