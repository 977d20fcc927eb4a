"""The instructions that kernels use, in PTX. `simulated_instructions` says what each one does.

Sizes and kinds are constants by the time a kernel is optimized, so the branches on them vanish.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from bnserve_kernels.cuda.arguments import BF16, DTYPES, F16, F32, F64, I64

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

function: Decorator = cuda.jit(device=True, forceinline=True)
formula = function
int32 = types.int32
_REGISTERS = {
    "r": types.uint32,
    "n": types.uint32,
    "i": types.int32,
    "l": types.int64,
    "d": types.float64,
}
_MOST_REGISTERS = 8
_WORD = np.uint32(0)
BLANK = (_WORD,) * 4


def _instruction(results: str, operands: str, emit: Callable[..., Any]) -> Any:
    """Make an intrinsic of `emit(builder, result types, operands)`, typed by register letters."""
    outputs = [_REGISTERS[letter] for letter in results]
    inputs = [_REGISTERS[letter] for letter in operands]
    result = outputs[0] if len(outputs) == 1 else types.Tuple(outputs) if outputs else types.none

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        given = zip(
            cgutils.unpack_tuple(builder, packed[0]), signature.args[0], inputs, strict=True
        )
        values = emit(
            builder,
            [context.get_value_type(output) for output in outputs],
            [context.cast(builder, *conversion) for conversion in given],
        )
        if len(values) > 1:
            return context.make_tuple(builder, result, values)
        return values[0] if values else context.get_dummy_value()

    def declare(context: Any, *given: Any) -> Any:
        return result(types.StarArgTuple.from_types(given)), generate

    return intrinsic(declare)


def _ptx(text: str, results: str, operands: str, ordered: bool = False) -> Any:
    """Make an intrinsic of inline PTX. An `ordered` one touches memory, and keeps its place."""
    constraints = [f"={letter}" for letter in results] + list(operands) + ["~{memory}"] * ordered

    def emit(builder: Any, outputs: list[Any], values: list[Any]) -> list[Any]:
        several = ir.LiteralStructType(outputs) if outputs else ir.VoidType()
        signature = ir.FunctionType(
            outputs[0] if len(outputs) == 1 else several, [value.type for value in values]
        )
        call = builder.asm(signature, text, ",".join(constraints), values, ordered)
        if len(outputs) == 1:
            return [call]
        return [builder.extract_value(call, index) for index in range(len(outputs))]

    return _instruction(results, operands, emit)


def _emit_shared_memory(builder: Any, outputs: list[Any], values: list[Any]) -> list[Any]:
    memory = builder.module.globals.get("block_memory")
    if memory is None:
        memory = ir.GlobalVariable(
            builder.module, ir.ArrayType(ir.IntType(8), 0), "block_memory", 3
        )
        memory.linkage, memory.align = "external", 128
    return [builder.ptrtoint(memory, outputs[0])]


def _emit_divide(builder: Any, outputs: list[Any], values: list[Any]) -> list[Any]:
    quotient = builder.udiv(*values)
    return [quotient, builder.sub(values[0], builder.mul(quotient, values[1]))]


@intrinsic  # type: ignore[untyped-decorator]
def registers(typing: Any, initial: Any) -> Any:
    element = types.unliteral(initial)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = cgutils.alloca_once(builder, context.get_data_type(element), _MOST_REGISTERS)
        for index in range(_MOST_REGISTERS):
            context.pack_value(builder, element, values[0], cgutils.gep(builder, first, index))
        return first

    return types.CPointer(element)(element), generate


load_pair = _ptx("ld.shared.v2.f64 {$0, $1}, [$2];", "dd", "r", True)
store_pair = _ptx("st.shared.v2.f64 [$0], {$1, $2};", "", "rdd", True)
shared_memory = _instruction("r", "", _emit_shared_memory)
divide = _instruction("ll", "ll", _emit_divide)
divide32 = _instruction("ii", "ii", _emit_divide)
fma = _ptx("fma.rn.f64 $0, $1, $2, $3;", "d", "ddd")
barrier = _ptx("barrier.sync 0;", "", "", True)
rough_inverse = _ptx("rcp.approx.ftz.f64 $0, $1;", "d", "d")
shuffle = _ptx(
    "{.reg .b32 a, b; mov.b64 {a, b}, $1; shfl.sync.bfly.b32 a, a, $2, 31, $3;"
    " shfl.sync.bfly.b32 b, b, $2, 31, $3; mov.b64 $0, {a, b};}",
    *("d", "drr", True),
)
subwarp_barrier = _ptx("bar.warp.sync $0;", "", "r", True)
atomic_store = _ptx(
    "{.reg .b128 w; mov.b128 w, {$1, $2}; st.relaxed.gpu.global.b128 [$0], w;}", "", "ldl", True
)
atomic_load = _ptx(
    "{.reg .b128 w; ld.relaxed.gpu.global.b128 w, [$2]; mov.b128 {$0, $1}, w;}", "dl", "l", True
)
await_previous_kernel = _ptx("griddepcontrol.wait;", "", "", True)
admit_next_kernel = _ptx("griddepcontrol.launch_dependents;", "", "", True)
pause = _ptx("nanosleep.u32 100;", "", "", True)

_keep = _ptx("createpolicy.fractional.L2::evict_normal.b64 $0, 1.0;", "l", "")
_evict = _ptx("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", "l", "")
request = _ptx("cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, $2;", "", "rll", True)
commit = _ptx("cp.async.commit_group;", "", "", True)
await_all_but = _ptx("cp.async.wait_group $0;", "", "n", True)
load_vector = _ptx("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "rrrr", "r", True)
prefetch = _ptx("prefetch.global.L2 [$0];", "", "l", True)
_store_words = _ptx("st.global.v4.b32 [$0], {$1, $2, $3, $4};", "", "lrrrr", True)
# Predicated, not branched, so that one load need not wait for the last.
_load_word = _ptx(
    "{.reg .pred p; setp.ne.u64 p, $1, 0; mov.b64 $0, 0; @p ld.global.u64 $0, [$1];}",
    *("l", "l", True),
)
_store_bits8, _store_bits16, _store_bits32, _store_bits64 = (
    _ptx(f"st.global.u{bits} [$0], $1;", "", "ll", True) for bits in (8, 16, 32, 64)
)
_from_f16 = _ptx("{.reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f64.f16 $0, a;}", "d", "r")
_from_high_f16 = _ptx("{.reg .b16 a, b; mov.b32 {a, b}, $1; cvt.f64.f16 $0, b;}", "d", "r")
_from_f32 = _ptx("cvt.f64.f32 $0, $1;", "d", "r")
_from_words = _ptx("mov.b64 $0, {$1, $2};", "d", "rr")
_to_f16 = _ptx(
    "{.reg .b16 a, b; cvt.rn.f16.f64 a, $1; cvt.rn.f16.f64 b, $2; mov.b32 $0, {a, b};}", "r", "dd"
)
_to_bf16 = _ptx(
    "{.reg .f32 a, b; cvt.rn.f32.f64 a, $1; cvt.rn.f32.f64 b, $2; cvt.rn.bf16x2.f32 $0, b, a;}",
    *("r", "dd"),
)
_to_f32 = _ptx("cvt.rn.f32.f64 $0, $1;", "r", "d")
_to_words = _ptx("mov.b64 {$0, $1}, $2;", "rr", "d")

# One bit field for each kind, so that a kind known only at run time needs no table in memory.
_LOG_SIZES = sum(int(math.log2(dtype.itemsize)) << 2 * kind for kind, dtype in enumerate(DTYPES))
_SIGNED = sum((dtype.kind == "i") << kind for kind, dtype in enumerate(DTYPES))


@function
def thread() -> Any:
    return int32(cuda.threadIdx.x)


@function
def block() -> Any:
    return int32(cuda.blockIdx.x)


@function
def blocks() -> Any:
    return int32(cuda.gridDim.x)


@function
def cache_policy(keep: int) -> Any:
    return _keep() if keep else _evict()


@function
def size_of(kind: int) -> int:
    return 1 << (_LOG_SIZES >> 2 * kind & 3)


@function
def lane(vector: Any, kind: int, index: int) -> Any:
    if kind == F64:
        return _from_words(vector[2 * index], vector[2 * index + 1])
    if kind == F32:
        return _from_f32(vector[index])
    pair = vector[index >> 1]
    if kind == F16:
        return _from_high_f16(pair) if index & 1 else _from_f16(pair)
    return _from_f32(pair & 0xFFFF0000 if index & 1 else pair << 16)


@function
def _word(values: Any, kind: int, index: int) -> Any:
    if kind == F64:
        return _to_words(values[index >> 1])[index & 1]
    if kind == F32:
        return _to_f32(values[index])
    low, high = values[2 * index], values[2 * index + 1]
    return _to_f16(low, high) if kind == F16 else _to_bf16(low, high)


@function
def narrow(values: Any, kind: int) -> Any:
    words = registers(_WORD)
    for index in range(4):
        words[index] = _word(values, kind, index)
    return words[0], words[1], words[2], words[3]


@function
def store_vector(address: int, vector: Any) -> None:
    _store_words(address, vector[0], vector[1], vector[2], vector[3])


@function
def store_lane(address: int, vector: Any, kind: int, index: int) -> None:
    if kind == F64:
        _store_bits64(address, vector[2 * index + 1] << 32 | vector[2 * index])
    elif kind == F32:
        _store_bits32(address, vector[index])
    else:
        _store_bits16(address, vector[index >> 1] >> 16 * (index & 1))


@function
def load_bits(address: int) -> Any:
    return _load_word(address & -8) >> 8 * (address & 7)


@function
def as_float(bits: int, kind: int) -> Any:
    if kind == F64:
        return _from_words(bits, bits >> 32)
    if kind == F16:
        return _from_f16(bits)
    return _from_f32(bits << 16 if kind == BF16 else bits)


@function
def as_integer(bits: int, kind: int) -> float:
    spare = 64 - 8 * size_of(kind)
    if _SIGNED >> kind & 1:
        return float(bits << spare >> spare)
    return float(types.uint64(bits << spare) >> types.uint64(spare))


@function
def store(address: int, kind: int, value: float) -> None:
    if kind == F64:
        low, high = _to_words(value)
        _store_bits64(address, high << 32 | low)
    elif kind == F32:
        _store_bits32(address, _to_f32(value))
    elif kind < F32:
        _store_bits16(address, _to_f16(value, value) if kind == F16 else _to_bf16(value, value))
    elif kind == I64:
        _store_bits64(address, int(value))
    else:
        _store_bits8(address, value != 0)
