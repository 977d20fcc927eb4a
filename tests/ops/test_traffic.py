"""What the operators ask of a server."""

import numpy as np

from bnserve.ops import caffe2, nd4j, tensorflow

X, V = np.ones((16, 8, 32, 8), np.float32), np.ones(8, np.float32)
TF = {"variance_epsilon": 1e-3, "scale_after_normalization": True}
# Each call, and how many tensors it takes.
CALLS = [
    (lambda c: caffe2.spatial_bn(c, X, V, V, V.copy(), V.copy()), 1),
    (lambda c: caffe2.spatial_bn(c, X, V, V, V.copy(), V.copy(), V, V, num_batches=2), 1),
    (lambda c: caffe2.spatial_bn(c, X, V, V, V, V, is_test=True), 1),
    (lambda c: caffe2.spatial_bn_gradient(c, X, V, X, V, V), 2),
    (lambda c: caffe2.batch_moments(c, X), 1),
    (lambda c: caffe2.batch_moments_gradient(c, V, V, X), 1),
    (lambda c: tensorflow.batch_norm_with_global_normalization(c, X, V, V, V, V, **TF), 1),
    (lambda c: tensorflow.batch_norm_with_global_normalization_grad(c, X, V, V, V, X, **TF), 2),
    (lambda c: nd4j.batchnorm(c, X, V, V, epsilon=1e-5), 1),
    (lambda c: nd4j.batchnorm_bp(c, X, V, V, V, V, X, epsilon=1e-5), 2),
]


def test_a_stateless_operator_sends_each_tensor_once_with_a_read_only_token(start_server, tmp_path):
    token = tmp_path / "reader"
    token.write_text("a-token-that-may-only-read")
    server = start_server(read_token_file=token)

    def received():
        return server.metric("bnserve_transferred_bytes_total", direction="received")

    with server.connect(token=token, shared_memory=False) as client:
        for call, tensors in CALLS:
            before = received()
            call(client)
            assert round((received() - before) / X.nbytes, 1) == tensors
