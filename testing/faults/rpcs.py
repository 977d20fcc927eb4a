"""Every unary RPC, from the descriptors, so that no new one goes untested."""

from typing import NamedTuple

from google.protobuf.descriptor import Descriptor

from bnserve_protos.inference import open_inference_pb2
from bnserve_protos.v1 import batch_norm_service_pb2, session_service_pb2


class Method(NamedTuple):
    path: str
    request: Descriptor


METHODS = [
    Method(f"/{service.full_name}/{method.name}", method.input_type)
    for module in (batch_norm_service_pb2, session_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if not method.client_streaming
]
"""Those of bnserve.v1, which a stream carries too."""
INFERENCE = [
    Method(f"/inference.GRPCInferenceService/{name.removesuffix('Request')}", message)
    for name, message in open_inference_pb2.DESCRIPTOR.message_types_by_name.items()
    if name.endswith("Request")
]
