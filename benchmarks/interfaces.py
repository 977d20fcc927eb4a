"""Each interface beside the plain call that does the same work, on a small and a large tensor."""

import asyncio
import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
import tritonclient.grpc as triton

import bnserve
from benchmarks import report
from benchmarks.timing import Call, race
from bnserve.ops import caffe2, nd4j, singa, tensorflow
from bnserve_protos import v1 as pb
from testing.certificates import Authority
from testing.clients import stubs
from testing.postgres import Cluster, find_programs
from testing.servers import ServerProcess

CHANNELS = 24
SHAPES = [(2, CHANNELS, 5, 5), (21, CHANNELS, 39, 41)]
ONES = np.ones(CHANNELS, np.float32)
ASYNC_CALLS = 10

Pair = tuple[str, tuple[Call, Call]]
"""A name, with the call and the plain call."""


def step(bn: bnserve.Session, x: np.ndarray, **options: object) -> Call:
    return lambda: bn.backward(bn.forward(x, training=True, **options), x)


def primed(client: bnserve.Client) -> bnserve.Session:
    bn = client.session("interfaces", channels=CHANNELS)
    bn.set(mean=ONES, variance=ONES)
    return bn


def operators(client: bnserve.Client, x: np.ndarray) -> Iterator[Pair]:
    v, last, call = ONES, np.ascontiguousarray(x.transpose(0, 2, 3, 1)), functools.partial
    given = call(client.forward, last, axes=3, mean=v, variance=v, scale=v, bias=v)
    gradients = call(client.gradients, last, last, v, v, axes=3, scale=v)
    options = {"variance_epsilon": 1e-3, "scale_after_normalization": True}
    forward = tensorflow.batch_norm_with_global_normalization
    backward = tensorflow.batch_norm_with_global_normalization_grad
    layer = singa.BatchNorm(client, "interfaces", f"singa{x.size}", x.shape[1:])
    yield from {
        "caffe2.spatial_bn": (
            call(caffe2.spatial_bn, client, x, v, v, v.copy(), v.copy()),
            call(client.forward, x, scale=v, bias=v, keep=False),
        ),
        "caffe2.spatial_bn_gradient": (
            call(caffe2.spatial_bn_gradient, client, last, v, last, v, v, order="NHWC"),
            gradients,
        ),
        "caffe2.batch_moments": (call(caffe2.batch_moments, client, x), call(client.moments, x)),
        "caffe2.batch_moments_gradient": (
            call(caffe2.batch_moments_gradient, client, v, v, x),
            call(client.moments_backward, x, v, v),
        ),
        "tensorflow, forward": (call(forward, client, last, v, v, v, v, **options), given),
        "tensorflow, gradient": (call(backward, client, last, v, v, v, last, **options), gradients),
        "nd4j.batchnorm": (call(nd4j.batchnorm, client, last, v, v, v, v, epsilon=1e-5), given),
        "nd4j.batchnorm_bp": (
            call(nd4j.batchnorm_bp, client, last, v, v, v, v, last, epsilon=1e-5),
            gradients,
        ),
        "singa.BatchNorm, step": (
            lambda: (layer.forward(x, True), layer.backward(x)),
            step(layer.session, x),
        ),
    }.items()


def inputs(client: bnserve.Client, x: np.ndarray) -> Iterator[Pair]:
    bn = primed(client)
    plain, mask = step(bn, x), np.random.default_rng(0).random((len(x), 1, *x.shape[2:])) < 0.8
    activations = client.session(
        "interfaces", f"each{x.size}", channels=x.shape[1:], axes=(1, 2, 3)
    )
    yield from {
        "Mask, step": (step(bn, x, mask=mask), plain),
        "Strided input, step": (step(bn, np.repeat(x, 2, axis=3)[..., ::2]), plain),
        "Channels last, step": (
            step(bn, x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)),
            plain,
        ),
        "uint8 input, step": (step(bn, abs(x).astype(np.uint8)), plain),
        "Per-activation statistics, step": (step(activations, x), plain),
    }.items()


@contextlib.contextmanager
def transports(
    folder: Path, server: ServerProcess
) -> Iterator[Callable[[np.ndarray], Iterator[Pair]]]:
    with contextlib.ExitStack() as stack:
        enter, authority = stack.enter_context, Authority(folder, "bench")
        cert, key = authority.issue("server")
        secure = enter(ServerProcess(folder / "tls", tls_cert=cert, tls_key=key))
        postgres = enter(
            ServerProcess(folder / "pg", store=enter(Cluster(find_programs())).create())
        )
        near, far = (primed(enter(server.connect(direct=direct))) for direct in (True, False))
        direct = primed(enter(server.connect(shared_memory=False)))
        options = {"tls": bnserve.TLS(authority.ca), "shared_memory": False}
        tls, grpc_tls = (primed(enter(secure.connect(**options, direct=d))) for d in (True, False))
        replica = primed(enter(postgres.connect()))
        unary = stubs(enter(far.connection.endpoint.channel()))["Forward"]
        stock = enter(triton.InferenceServerClient(server.address))
        loop, client = enter(asyncio.Runner()), bnserve.aio.connect(server.address)
        stack.callback(lambda: loop.run(client.close()))
        awaited = loop.run(client.session("interfaces"))

        def pairs(x: np.ndarray) -> Iterator[Pair]:
            def by_unary() -> np.ndarray:
                tensor = pb.Tensor(dtype=pb.D_TYPE_FLOAT32, shape=x.shape, data=x.tobytes())
                request = pb.ForwardRequest(x=tensor, session={"model": "interfaces"})
                return np.frombuffer(unary(request).y.data, np.float32)

            def by_triton_client() -> np.ndarray:
                tensor = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
                return stock.infer("interfaces/default", [tensor]).as_numpy("y")

            async def several() -> None:
                for _ in range(ASYNC_CALLS):
                    await awaited.forward(x)

            over_grpc = functools.partial(far.forward, x)
            yield from {
                f"Async client, {ASYNC_CALLS} inferences": (
                    lambda: loop.run(several()),
                    lambda: [near.forward(x).version for _ in range(ASYNC_CALLS)],
                ),
                "Unary inference, through gRPC": (by_unary, over_grpc),
                "Open Inference Protocol, through gRPC": (by_triton_client, over_grpc),
                "TLS inference, through gRPC": (functools.partial(grpc_tls.forward, x), over_grpc),
                "TLS inference, over direct TCP": (
                    functools.partial(tls.forward, x),
                    functools.partial(direct.forward, x),
                ),
                "PostgreSQL, step": (step(replica, x), step(near, x)),
            }.items()

        yield pairs


def whole_models(client: bnserve.Client, folder: Path) -> list[tuple[str, str, str]]:
    rows = []
    for layers, channels in ((53, 512), (2000, 64)):
        keys = (
            f"bn{index}.{name}"
            for index in range(layers)
            for name in ("mean", "var", "scale", "bias")
        )
        safetensors.numpy.save_file(
            {key: np.ones(channels, np.float32) for key in keys}, folder / "in"
        )
        model = client.model(f"whole{layers}")
        calls = {
            "load": functools.partial(model.load, folder / "in", convention="flax"),
            "save": functools.partial(model.save, folder / "out"),
        }
        rows.append((f"{layers} layers of {channels}", *map(report.duration, race(calls).values())))
    return rows


def command_line(address: str) -> list[tuple[str, str]]:
    program = Path(sys.executable).with_name("bnserve")
    run = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    commands = {"bnserve --help": ["--help"], "bnserve ls": ["ls", "--address", address]}
    calls = {name: functools.partial(run, [program, *words]) for name, words in commands.items()}
    return [
        (name, report.duration(seconds))
        for name, seconds in race(calls, samples=1, rounds=5).items()
    ]


def main() -> None:
    print(report.hardware("grpcio"), "\n")
    Path("build").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir="build") as name,
        ServerProcess(folder := Path(name)) as server,
        server.connect() as client,
        transports(folder, server) as others,
    ):
        header, rows = ["Interface"], {}
        for shape in SHAPES:
            x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
            header += [report.size(x.nbytes), "To plain"]
            for name, (call, plain) in (*operators(client, x), *inputs(client, x), *others(x)):
                ours, base = race({"call": call, "plain": plain}, sample_seconds=0.02).values()
                rows.setdefault(name, [name]).extend([report.duration(ours), f"{ours / base:.2f}×"])
        print(report.table(header, rows.values()), "\n")
        print(report.table(("Model", "load", "save"), whole_models(client, folder)), "\n")
        print(report.table(("Command", "Time"), command_line(server.address)))


if __name__ == "__main__":
    main()
