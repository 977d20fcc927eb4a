"""Between a table's columns and the channels that they belong to."""

from bnserve_kernels.cpu.compile import inline
from bnserve_kernels.cpu.memory import Doubles, Pointer, address, copy_bytes
from bnserve_kernels.cpu.plan import PLANAR, Block, Plan


@inline
def columns_of(plan: Plan, block: Block) -> int:
    return block.runs if plan.variant & PLANAR else block.length


@inline
def spread(plan: Plan, channels: int, columns: int, row: Pointer) -> None:
    """Turn a row of one value for each channel into one for each column."""
    inner = 1 if plan.variant & PLANAR else plan.inner
    for channel in range(channels - 1 if inner > 1 else -1, -1, -1):
        value = row[channel]
        for column in range(channel * inner, (channel + 1) * inner):
            row[column] = value
    done = channels * inner
    while done < columns:
        more = min(done, columns - done)
        copy_bytes(row + done, row, address(row + more) - address(row))
        done += more


@inline
def gather(plan: Plan, channels: int, columns: int, row: Doubles) -> None:
    """Turn a row of one sum for each column into one for each channel, folds first and pairwise."""
    inner = 1 if plan.variant & PLANAR else plan.inner
    width = channels * inner
    while columns > width:
        upper = columns // width // 2 * width
        columns -= upper
        for column in range(upper):
            row[column] += row[columns + column]
    for channel in range(channels if inner > 1 else 0):
        total = 0.0
        for column in range(channel * inner, (channel + 1) * inner):
            total += row[column]
        row[channel] = total
