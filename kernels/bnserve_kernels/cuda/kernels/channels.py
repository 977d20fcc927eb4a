"""Per-channel values: the vectors of a call, tables of records, and the shared formulas."""

from bnserve_kernels import formulas
from bnserve_kernels.cuda.arguments import F64, I64, KIND_BITS, Statistics
from bnserve_kernels.cuda.target import gpu

moments_from_sums = gpu.formula(formulas.moments_from_sums)
inv_root = gpu.formula(formulas.inv_root)
input_gradient = gpu.formula(formulas.input_gradient)
statistics_gradient = gpu.formula(formulas.statistics_gradient)
_inv_std = gpu.formula(formulas.inv_std)

Record = tuple[float, float, float, float]


@gpu.function
def read(vector: int, channel: int, default: float) -> float:
    if not vector:
        return default
    kind = vector & ((1 << KIND_BITS) - 1)
    return gpu.load_float((vector >> KIND_BITS) + channel * gpu.size_of(kind), kind)


@gpu.function
def count(statistics: Statistics, channel: int) -> float:
    if not statistics.counts:
        return statistics.count
    return gpu.load_integer(statistics.counts + 8 * channel, I64)


@gpu.function
def inv_std(statistics: Statistics, variance: float) -> float:
    return _inv_std(variance, statistics.epsilon, statistics.epsilon_outside != 0)


@gpu.function
def write(vectors: int, index: int, value: float) -> None:
    gpu.store(vectors + 8 * index, F64, value)


@gpu.function
def _halves(table: int, index: int) -> tuple[int, int]:
    """Where a record lies. Shuffling each 128 bytes spreads any stride over all memory banks."""
    chunk = 2 * index
    chunk ^= (chunk >> 3 ^ chunk >> 6 ^ chunk >> 9) & 7
    return table + 16 * chunk, table + 16 * (chunk ^ 1)


@gpu.function
def load_record(table: int, index: int) -> Record:
    first, second = _halves(table, index)
    return gpu.load_pair(first) + gpu.load_pair(second)


@gpu.function
def store_record(table: int, index: int, record: Record) -> None:
    first, second = _halves(table, index)
    gpu.store_pair(first, record[0], record[1])
    gpu.store_pair(second, record[2], record[3])
