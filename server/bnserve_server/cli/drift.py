"""`bnserve drift`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bnserve_server.cli import output

if TYPE_CHECKING:
    from bnserve import Client
    from bnserve.transport.call import Plan


def drift(
    client: "Client",
    model: Annotated[str, Argument(help="The model's name.")],
    layers: Annotated[int, Option(min=1, help="How many layers to list.")] = 10,
    channels: Annotated[int, Option(min=0, max=256, help="How many channels of each.")] = 3,
    as_json: output.Json = False,
) -> None:
    """List the layers and channels whose inference inputs are farthest from the statistics."""
    from bnserve.drivers.threads import run

    sampled = run(client.connection, _sampled_layers(model, channels))
    worst = sampled[:layers]
    if as_json:
        output.dump(worst)
    elif not worst:
        output.say(f"this server has sampled no inference on {model} lately")
    else:
        output.table(("layer", "score", "batches", "worst channels"), map(_row, worst))
        if rest := len(sampled) - len(worst):
            output.say(f"and {output.counted(rest, 'more layer')}, which --layers lists")


def _sampled_layers(model: str, channels: int) -> "Plan[list[dict[str, Any]]]":
    from bnserve.handles import text
    from bnserve.transport.call import Call

    call = Call()
    call.message.get_drift.model = text("model", model)
    call.message.get_drift.channels = channels
    answer = yield call
    return [
        {
            "layer": layer.layer,
            "score": layer.score,
            "batches": layer.batches,
            "channels": [
                {"channel": each.channel, "mean": each.mean, "deviation": each.deviation}
                for each in layer.channels
            ],
        }
        for layer in answer.reply.get_drift.layers
    ]


def _row(layer: dict[str, Any]) -> tuple[object, ...]:
    worst = map("{channel} (mean {mean:+.2f}, ×{deviation:.2f})".format_map, layer["channels"])
    return layer["layer"], f"{layer['score']:.2f}", layer["batches"], ", ".join(worst)
