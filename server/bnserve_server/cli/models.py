"""`bnserve load`, `save`, `snapshot`, `restore` and `rm`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from bnserve_server.cli import output
from bnserve_server.cli.output import Json, counted

if TYPE_CHECKING:
    from bnserve import Client

Model = Annotated[str, Argument(help="The model's name.")]
Snapshot = Annotated[str, Argument(help="The snapshot's name.")]
Checkpoint = Annotated[Path, Argument(help="A safetensors file.")]


def load(
    client: "Client",
    model: Model,
    file: Checkpoint,
    convention: Annotated[
        str | None, Option(help="torch, keras, flax, onnx and so on, unless the file records one.")
    ] = None,
    epsilon: Annotated[float | None, Option(help="If it is not the convention's.")] = None,
    as_json: Json = False,
) -> None:
    """Load every batch normalization layer of a checkpoint."""
    choices: dict[str, Any] = {"convention": convention, "epsilon": epsilon}
    with output.progress("Loading"):
        loaded = client.model(model).load(file, **choices)
    text = f"Loaded {counted(len(loaded.layers), 'layer')} into {model}"
    text += f", and skipped {counted(len(loaded.skipped), 'other key')}." if loaded.skipped else "."
    if loaded.epsilon is not None and epsilon is None:
        text += f" The file holds no epsilon, so {loaded.epsilon:g} is assumed (--epsilon)."
    output.report(as_json, loaded, text)


def save(
    client: "Client",
    model: Model,
    file: Checkpoint,
    snapshot: Annotated[str | None, Option(help="Save this snapshot instead.")] = None,
    as_json: Json = False,
) -> None:
    """Save a model's states and settings."""
    with output.progress("Saving"):
        layers = client.model(model).save(file, snapshot=snapshot)
    output.report(as_json, {"layers": layers}, f"Saved {counted(len(layers), 'layer')} to {file}.")


def snapshot(
    client: "Client",
    model: Model,
    name: Snapshot,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace one of that name.")] = False,
    as_json: Json = False,
) -> None:
    """Keep a copy of a model as it is now."""
    with output.progress("Copying"):
        layers = client.model(model).snapshot(name, overwrite=overwrite)
    output.report(as_json, {"layers": layers}, f"Kept {counted(len(layers), 'layer')} as {name}.")


def restore(client: "Client", model: Model, name: Snapshot, as_json: Json = False) -> None:
    """Make a model what it was at a snapshot."""
    with output.progress("Restoring"):
        layers = client.model(model).restore(name)
    output.report(
        as_json, {"layers": layers}, f"Restored {counted(len(layers), 'layer')} from {name}."
    )


def rm(
    client: "Client",
    model: Model,
    layer: Annotated[str | None, Argument(help="Delete only this layer.")] = None,
    snapshot: Annotated[str | None, Option(help="Delete only this snapshot.")] = None,
    as_json: Json = False,
) -> None:
    """Delete a model's layers, one layer, or one snapshot."""
    if layer is not None and snapshot is not None:
        raise BadParameter("give a layer or --snapshot, not both")
    if layer is None:
        count = client.model(model).delete(snapshot=snapshot)
    else:
        from bnserve.calls.models import delete_layer
        from bnserve.drivers.threads import run

        run(client.connection, delete_layer(client.model(model), layer))
        count = 1
    text = f"Deleted {counted(count, 'layer')}."
    if layer is None and (left := client.model(model).snapshots()):
        text += f" These snapshots remain: {', '.join(left)}."
    output.report(as_json, {"deleted": count}, text)
