"""`bnserve forward`."""

import math
import mmap
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bnserve_server.cli import output

if TYPE_CHECKING:
    from bnserve import Client, Session
    from bnserve_kernels.arrays import Array


def forward(
    client: "Client",
    model: Annotated[str, Argument(help="The model's name.")],
    x: Annotated[Path, Argument(help="The batch, as a .npy file.")],
    y: Annotated[Path, Argument(help="The .npy file to write.")],
    layer: Annotated[str, Option(help="The layer's name.")] = "default",
    training: Annotated[
        bool,
        Option(
            "--training",
            help="Use the batch's own statistics and update the session, creating it if need be.",
        ),
    ] = False,
    convention: Annotated[
        str | None, Option(help="For a new session. The default is onnx.")
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Normalize a .npy file through a session."""
    import numpy as np

    from bnserve.files import replacing

    batch = _read(x)
    # Opened first, so that a path that cannot be written stops the call before it updates.
    with replacing(y) as partial, partial.open("wb") as file, output.progress("Normalizing"):
        session = _session(client, model, layer, convention, batch if training else None)
        result = session.forward(batch, training=training, keep=False)
        np.save(file, result.y)
    output.report(
        as_json,
        {"y": str(y), "version": result.version, "updated": result.updated},
        f"Wrote {y}: {result.y.dtype} {result.y.shape}. The session is "
        f"{'now ' * result.updated}at version {result.version}.",
    )


def _read(path: Path) -> "Array":
    import numpy as np

    from bnserve import InvalidArgument
    from bnserve_kernels.arrays import as_array

    npy = np.lib.format
    try:
        # A mapping ends with the file, so no size that the header claims is ever allocated.
        with path.open("rb") as file:
            data: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        is_first = npy.read_magic(data) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(data)
        claimed, held = math.prod(shape) * dtype.itemsize, len(data) - data.tell()
        if not 0 <= claimed <= held:
            raise ValueError(f"its shape {shape} takes {claimed} bytes, and it holds {held}")
        flat = np.frombuffer(data, dtype, math.prod(shape), data.tell())
        return as_array("x", flat.reshape(shape, order="F" if is_fortran else "C"))
    except (OSError, ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise InvalidArgument(f"cannot read {path} as a .npy file of numbers: {error}") from None


def _session(
    client: "Client", model: str, layer: str, convention: Any, first: "Array | None"
) -> "Session":
    """Open the session, creating it to fit the `first` batch if it is absent and there is one."""
    from bnserve import NotFound
    from bnserve_kernels import checks, conventions

    try:
        return client.session(model, layer, convention=convention)
    except NotFound:
        if first is None:
            raise NotFound(
                f"the session {model!r}/{layer!r} does not exist: give a --layer that "
                "`bnserve ls MODEL` lists, or start it with --training or `bnserve load`"
            ) from None
    name = conventions.chosen(convention=convention).get("convention", "onnx")
    axes = conventions.CONVENTIONS[name].axes or range(1, first.ndim)
    channels = [first.shape[axis] for axis in checks.kept_axes(axes, first.shape)]
    return client.session(model, layer, channels=channels, convention=convention)
