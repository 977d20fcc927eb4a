"""Forward and Backward as one node of torch's autograd graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnserve.torch.mirror import Mirror
from bnserve_kernels.arrays import Vector, as_array

_DROPPED = np.empty(0)


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mirror: Mirror,
        training: bool,
        update: bool,
        has_backward: bool,
    ) -> Tensor:
        host, rounds = x.cpu(), mirror.rounds_now()
        y = torch.empty_like(host)
        result = mirror.forward(
            as_array("x", host),
            np.ones(x.shape[1]) if weight is None else as_array("weight", weight.cpu()),
            np.zeros(x.shape[1]) if bias is None else as_array("bias", bias.cpu()),
            as_array("y", y),
            training=training,
            update=update,
            has_backward=has_backward,
            sync=rounds.next() if rounds else None,
        )
        # torch holds x, or recomputes it, and nothing here may hold y.
        result.y = _DROPPED
        ctx.save_for_backward(x)
        ctx.mirror, ctx.result, ctx.rounds = mirror, result, rounds
        ctx.parameters = [p if p is None else (p.device, p.dtype) for p in (weight, bias)]
        return y.to(x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a bnserve layer has no double backward (create_graph=True): revert it first"
            )
        (x,) = ctx.saved_tensors
        host = x.cpu()
        dx = torch.empty_like(host)
        ctx.mirror.outbox.flush()
        gradients = ctx.mirror.backward(
            ctx.result,
            dy.cpu(),
            x=host,
            sync=ctx.rounds.next() if ctx.rounds else None,
            out=as_array("dx", dx),
        )
        dweight, dbias = map(_placed, (gradients.dscale, gradients.dbias), ctx.parameters)
        return dx.to(x.device), dweight, dbias, None, None, None, None


def _placed(vector: Vector, place: tuple[torch.device, torch.dtype] | None) -> Tensor | None:
    return None if place is None else torch.from_numpy(vector).to(*place)
