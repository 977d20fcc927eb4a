"""The commands that work on one whole model."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from bnserve_server.cli import confirmation, output
from bnserve_server.cli.output import Json, Yes, counted

if TYPE_CHECKING:
    from bnserve import Client, LayerDiff

Model = Annotated[str, Argument(help="The model's name.")]
Snapshot = Annotated[str, Argument(help="The snapshot's name.")]


def load(
    client: "Client",
    model: Model,
    file: Annotated[
        Path, Argument(help="A safetensors, PyTorch, .npz, ONNX or Keras file, or a shard index.")
    ],
    prefix: Annotated[str, Option(help="Load only the keys with this start, and drop it.")] = "",
    convention: Annotated[
        str | None, Option(help="torch, keras, flax, onnx and so on, if the keys do not say.")
    ] = None,
    epsilon: Annotated[float | None, Option(help="If it is not the convention's.")] = None,
    as_json: Json = False,
) -> None:
    """Load every batch normalization layer of a checkpoint."""
    choices: dict[str, Any] = {"convention": convention, "epsilon": epsilon}
    with output.progress("Loading"):
        loaded = client.model(model).load(file, prefix=prefix, **choices)
    text = f"Loaded {counted(len(loaded.layers), 'layer')} into {model}"
    text += f", and skipped {counted(len(loaded.skipped), 'other key')}." if loaded.skipped else "."
    if loaded.epsilon is not None and epsilon is None:
        text += f" The file holds no epsilon, so {loaded.epsilon:g} is assumed (--epsilon)."
    for field, value in ("scale", 1), ("bias", 0):
        if layers := [layer for layer, fields in loaded.missing.items() if field in fields]:
            text += f" It holds no {field} for {output.some_layers(layers)}, so that is {value}."
    if loaded.clamped:
        text += f" A variance just below 0 was taken as 0 in {output.some_layers(loaded.clamped)}."
    output.report(as_json, loaded, text)


def save(
    client: "Client",
    model: Model,
    file: Annotated[Path, Argument(help="The safetensors file to write.")],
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


def restore(
    client: "Client", model: Model, name: Snapshot, yes: Yes = False, as_json: Json = False
) -> None:
    """Make a model what it was at a snapshot."""
    if confirmation.is_needed(yes) and name in client.model(model).snapshots():
        confirmation.ask(client, [(model, None)])
    with output.progress("Restoring"):
        layers = client.model(model).restore(name)
    output.report(
        as_json, {"layers": layers}, f"Restored {counted(len(layers), 'layer')} from {name}."
    )


def merge(
    client: "Client",
    model: Model,
    sources: Annotated[list[str], Argument(help="The models to pool.")],
    as_json: Json = False,
) -> None:
    """Replace a model's statistics by those of other models, pooled by count."""
    with output.progress("Merging"):
        layers = client.model(model).merge(sources)
    text = f"Merged {counted(len(layers), 'layer')} of {counted(len(sources), 'model')}"
    output.report(as_json, {"layers": layers}, f"{text} into {model}.")


def diff(
    client: "Client",
    model: Model,
    other: Annotated[str | None, Argument(help="The model to compare it with.")] = None,
    snapshot: Annotated[str | None, Option(help="Compare with this snapshot.")] = None,
    as_json: Json = False,
) -> None:
    """List the layers in which two models differ, the farthest first."""
    with output.progress("Comparing"):
        layers = client.model(model).diff(other, snapshot=snapshot)
    changed = {name: each for name, each in layers.items() if each.distance or each.differences}
    if as_json:
        output.dump({name: _diff_json(each) for name, each in layers.items()})
    elif changed:
        names = sorted(changed, key=lambda name: -changed[name].distance)
        columns = "layer", "distance", "worst channels", "also differs"
        output.table(columns, (_diff_row(name, changed[name]) for name in names))
    else:
        output.say(f"No difference in {counted(len(layers), 'layer')}.")


def reset(client: "Client", model: Model, as_json: Json = False) -> None:
    """Forget a model's statistics and counts, but not its scale and bias."""
    layers = client.model(model).reset()
    output.report(as_json, {"layers": layers}, f"Reset {counted(len(layers), 'layer')}.")


def freeze(client: "Client", model: Model, as_json: Json = False) -> None:
    """Stop batches from changing a model."""
    layers = client.model(model).freeze()
    output.report(as_json, {"layers": layers}, f"Froze {counted(len(layers), 'layer')}.")


def unfreeze(client: "Client", model: Model, as_json: Json = False) -> None:
    """Let batches change a model again."""
    layers = client.model(model).unfreeze()
    output.report(as_json, {"layers": layers}, f"Unfroze {counted(len(layers), 'layer')}.")


def rm(
    client: "Client",
    model: Model,
    layer: Annotated[str | None, Argument(help="Delete only this layer.")] = None,
    snapshot: Annotated[str | None, Option(help="Delete only this snapshot.")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete a model's layers, one layer, or one snapshot."""
    if layer is not None and snapshot is not None:
        raise BadParameter("give a layer or --snapshot, not both")
    if confirmation.is_needed(yes):
        confirmation.ask(client, [(model, snapshot)], layer)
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


def _diff_row(name: str, layer: "LayerDiff") -> tuple[str, ...]:
    worst = ", ".join(f"{at} ({distance:.3g})" for at, distance in layer.worst_channels.items())
    return name, f"{layer.distance:.3g}", worst, ", ".join(layer.differences)


def _diff_json(layer: "LayerDiff") -> dict[str, object]:
    worst = {at: _finite(distance) for at, distance in layer.worst_channels.items()}
    distance = _finite(layer.distance)
    return {"distance": distance, "worst_channels": worst, "differences": layer.differences}


def _finite(distance: float) -> float | None:
    """JSON has no infinity, so that becomes null."""
    return distance if distance < math.inf else None
