"""Tables and charts of benchmark results."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from bnserve_kernels import machine

Points = Sequence[tuple[float, float]]
"""(bytes, ratio)."""


def duration(seconds: float) -> str:
    unit, name = next(pair for pair in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= pair[0])
    return f"{_three_digits(seconds / (unit or 1e-6))} {name}"


def size(count: float) -> str:
    power = sum(count >= 1024**power for power in (1, 2, 3))
    return f"{_three_digits(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns also line up in a terminal."""
    lines = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def hardware(*packages: str) -> str:
    """One line that names this machine, and the versions of `packages`."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    versions = [f"{package} {metadata.version(package)}" for package in packages]
    cpus = f"{machine.cpu_count()} × {model[1] if model else platform.machine()}"
    return ", ".join([cpus, f"Python {platform.python_version()}", *versions])


def ratio_chart(path: Path, title: str, panels: Mapping[str, Mapping[str, Points]]) -> None:
    """Speed-ups against size on log axes: panels side by side, each with its named series."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.0, 3.2 * len(panels)), 3.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for plot, (name, series) in zip(axes, panels.items(), strict=True):
        for (label, points), marker in zip(series.items(), "os^Dv<>P", strict=False):
            plot.scatter(*zip(*points, strict=True), s=16, marker=marker, alpha=0.75, label=label)
        plot.axhline(1, color="black", linewidth=1)
        plot.set_title(name, fontsize=10)
        plot.set_xscale("log", base=2)
        plot.set_yscale("log", base=2)
        plot.xaxis.get_major_locator().set_params(numticks=5)
        plot.xaxis.set_major_formatter(lambda value, _: size(value))
        plot.yaxis.set_major_formatter("{x:g}×")
        plot.tick_params(labelsize=8)
        plot.grid(alpha=0.25)
    axes[0].legend(fontsize=8)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"
