"""Figures from the test suites of libnd4j, SINGA, TensorFlow and ONNX."""

import importlib
import tomllib
from importlib import resources

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

from bnserve.ops import caffe2, nd4j, singa, tensorflow

CASES = tomllib.loads((resources.files("testing") / "known_answers.toml").read_text())


def run_tensorflow(client, model, args, x, mean, variance, gamma, beta):
    y = tensorflow.batch_norm_with_global_normalization(
        client, x, mean, variance, beta, gamma,
        variance_epsilon=args["epsilon"],
        scale_after_normalization=args["scale_after_normalization"],
    )  # fmt: skip
    return {"y": y}


def run_singa(client, model, args, x, gamma, beta, running_mean, running_variance, dy=None):
    if args["engine"] == "cudnn":
        options = {"epsilon": args["epsilon"], "momentum": 1 - args["factor"]}
        result = caffe2.spatial_bn(
            client, x, gamma, beta, running_mean, running_variance, **options
        )
        return {"y": result.y}
    layer = singa.BatchNorm(client, model, "bn", x.shape[1:], factor=args["factor"])
    layer.session.set(scale=gamma, bias=beta, mean=running_mean, variance=running_variance)
    y = layer.forward(x, args["training"])
    if dy is None:
        return {"y": y}
    dx, (dgamma, dbeta, _, _) = layer.backward(dy)
    return {"dx": dx, "dgamma": dgamma, "dbeta": dbeta}


def run_nd4j(client, model, args, **inputs):
    options = {"epsilon": args["epsilon"], "axes": args.get("axes")}
    if "dy" in inputs:
        return nd4j.batchnorm_bp(client, **inputs, **options)._asdict()
    return {"y": nd4j.batchnorm(client, **inputs, **options)}


def arrays(tensors, dtype):
    return {name: np.array(values, dtype) for name, values in tensors.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_operator_gives_the_figures_of_its_own_test_suite(any_client, model, case, dtype):
    run = {"tensorflow": run_tensorflow, "singa": run_singa, "nd4j": run_nd4j}[case["framework"]]

    outputs = run(any_client, model, case["options"], **arrays(case["inputs"], dtype))

    for name, expected in arrays(case["outputs"], dtype).items():
        np.testing.assert_allclose(outputs[name], expected, 0, case["tolerance"], strict=True)


@pytest.fixture(scope="module")
def onnx_cases():
    # Importing one operator's module registers its cases; collect_testcases would build them all.
    importlib.import_module("onnx.backend.test.case.node.batch_normalization")
    cases = [case for case in node._NodeTestCases if "batchnorm" in case.name]
    assert len(cases) >= 4
    return cases


def test_the_onnx_node_tests_pass_as_an_operator_and_as_a_session(any_client, model, onnx_cases):
    for case in onnx_cases:
        [(inputs, expected)], [operator] = case.data_sets, case.model.graph.node
        x, scale, bias, mean, var = (array.copy() for array in inputs)
        given = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
        training = bool(given.pop("training_mode", 0))
        bn = any_client.session(
            model,
            case.name,
            channels=len(scale),
            epsilon=given.get("epsilon"),
            decay=given.get("momentum"),
        )
        bn.set(scale=scale, bias=bias, mean=mean, variance=var)

        y, state = bn.forward(x, training=training).y, bn.state()
        result = caffe2.spatial_bn(
            any_client, x, scale, bias, mean, var, is_test=not training, **given
        )

        for outputs in ((y, state.mean, state.variance), result if training else [result]):
            for actual, wanted in zip(outputs[: len(expected)], expected, strict=True):
                np.testing.assert_allclose(actual, wanted, case.rtol, case.atol, err_msg=case.name)
