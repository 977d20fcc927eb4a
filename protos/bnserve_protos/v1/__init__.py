"""The .proto files, and every message of the stubs that `make stubs` generates from them."""

# ruff: noqa: F403
# mypy: disable-error-code="assignment,misc"
from bnserve_protos.v1.batch_norm_service_pb2 import *
from bnserve_protos.v1.drift_pb2 import *
from bnserve_protos.v1.history_pb2 import *
from bnserve_protos.v1.operations_pb2 import *
from bnserve_protos.v1.session_pb2 import *
from bnserve_protos.v1.session_service_pb2 import *
from bnserve_protos.v1.tensor_pb2 import *
