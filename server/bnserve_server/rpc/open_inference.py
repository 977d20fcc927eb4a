"""The methods of the Open Inference Protocol, which are unary only."""

from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_server.operations import open_inference
from bnserve_server.rpc.methods import Method, never

METHODS = [
    Method(
        "inference.GRPCInferenceService",
        name,
        getattr(oip, f"{name}Request"),
        getattr(oip, f"{name}Response"),
        handler,
        never,
    )
    for name, handler in (
        ("ServerLive", open_inference.server_live),
        ("ServerReady", open_inference.server_ready),
        ("ServerMetadata", open_inference.server_metadata),
        ("ModelReady", open_inference.model_ready),
        ("ModelMetadata", open_inference.model_metadata),
        ("ModelInfer", open_inference.model_infer),
    )
]
