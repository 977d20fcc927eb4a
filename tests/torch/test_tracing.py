"""Compilers, exporters and transforms see a converted net as they do its plain twin."""

import copy
import io

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from bnserve.torch import exported
from tests.torch.nets import assert_stored, checkpoint_of, conv_net, images, train, values_of


@pytest.fixture
def pair(convert):
    plain = conv_net()
    return plain, convert(copy.deepcopy(plain))


@pytest.fixture
def local_pair(local):
    plain = conv_net(torch.float32)
    return plain, local(copy.deepcopy(plain))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_compiled_net_is_one_graph_that_counts_each_batch_once(pair, stored):
    plain, served = pair
    compiled = torch.compile(served, fullgraph=True, backend="aot_eager")

    assert_close(*train(plain, compiled))
    for net in pair:
        net[1].momentum = None
        net[4].running_mean.add_(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(*train(plain, compiled, steps=2))

    assert_stored(stored(), plain)
    x = images()
    assert_close(compiled.eval()(x), plain.eval()(x))


def test_a_compiled_checkpoint_with_any_batch_size_counts_each_batch_once(local_pair, stored):
    plain, served = local_pair
    compiled = torch.compile(
        lambda x: checkpoint(served, x, use_reentrant=False),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for size in (4, 3):
        x = images(torch.float32)[:size]
        compiled(x).sin().sum().backward()
        plain(x)
    assert_stored(stored(), plain)


def test_a_graph_keeps_both_batches_of_a_layer_that_runs_twice(local, stored):
    plain = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    served, x = local(copy.deepcopy(plain)), torch.randn(8, 3)
    with torch.no_grad():
        twice = torch.compile(lambda x: served(served(x) + 1), fullgraph=True, backend="aot_eager")
        assert_close(twice(x), plain(plain(x) + 1))
    assert_stored(stored(), plain)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_an_exported_program_has_only_torchs_operators(local_pair, stored, training, strict):
    before, x = values_of(stored()), images(torch.float32)
    programs = [torch.export.export(net.train(training), (x,), strict=strict) for net in local_pair]

    assert_close(*(copy.deepcopy(program.module())(x + 1) for program in programs))
    assert "bnserve" not in programs[1].graph_module.code
    assert values_of(stored()) == before


@pytest.mark.parametrize("strict", [False, True])
def test_batches_of_an_exported_program_count_once_and_erase_no_others(
    local_pair, stored, other_client, model, strict
):
    plain, served = local_pair
    x, theirs = images(torch.float32), torch.randn(5, 3, 2, 2)
    program = torch.export.export(served, (x,), strict=strict).module()

    for use in (torch.nn.Module.state_dict, lambda net: net(x), lambda net: net.eval().train()):
        other_client.session(model, "1").observe(theirs), plain[1](theirs)
        train(plain, program, steps=2)
        use(served), use(plain)
        assert_stored(stored(), plain)

    for net in local_pair:
        net[4].running_var.zero_(), net[4].num_batches_tracked.add_(1)
        net(x)
    assert_stored(stored(), plain)


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
def test_a_program_still_exports_and_trains_if_dynamo_ignores_our_mark(
    local_pair, stored, monkeypatch
):
    monkeypatch.delattr(exported.note_export, "_dynamo_marked_constant")
    plain, served = local_pair
    program = torch.export.export(served, (images(torch.float32),), strict=True).module()
    train(plain, program), train(plain, served)
    assert_stored(stored(), plain)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_file_computes_what_the_net_does(convert, stored, tmp_path, dynamo):
    plain, x, path = conv_net(torch.float32).eval(), images(torch.float32), tmp_path / "net.onnx"
    served, before = convert(copy.deepcopy(plain)), values_of(stored())

    torch.onnx.export(served, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)

    [y] = onnxruntime.InferenceSession(path).run(None, {"x": (x + 1).numpy()})
    assert_close(torch.from_numpy(y), plain(x + 1), rtol=1e-4, atol=1e-4)
    assert values_of(stored()) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("training", [False, True])
def test_a_traced_net_can_be_saved_and_computes_what_its_twin_does(pair, training):
    x, outputs = images(), []
    for net in pair:
        torch.jit.save(torch.jit.trace(net.train(training), x), file := io.BytesIO())
        outputs.append(torch.jit.load(io.BytesIO(file.getvalue()))(x + 1))
    assert_close(*outputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda net, x: torch.jit.trace(net, x)(x + 1),
        lambda net, x: torch.jit.trace(net, x, check_inputs=[(x,), (x + 1,)]),
        lambda net, x: torch.jit.trace(lambda x: net(x).relu(), x),
        lambda net, x: torch.onnx.export(
            net, (x,), io.BytesIO(), dynamo=False, training=torch.onnx.TrainingMode.TRAINING
        ),
    ],
    ids=["module", "two checks", "function", "onnx"],
)
def test_tracing_in_training_mode_changes_no_statistics_and_erases_no_batch(
    local_pair, stored, other_client, model, trace
):
    plain, served = local_pair
    x, theirs = images(torch.float32), torch.randn(5, 3, 2, 2)
    served.requires_grad_(False)  # A traced function holds the Parameters as constants.

    with pytest.warns(torch.jit.TracerWarning, match="never updates running statistics"):
        trace(served, x)

    assert_close(dict(served.named_buffers()), dict(plain.named_buffers()))
    other_client.session(model, "1").observe(theirs), plain[1](theirs)
    served(x), plain(x)
    assert_stored(stored(), plain)


def test_graphs_from_fx_count_their_batches(pair, stored):
    plain, served = pair
    assert_close(*train(plain, torch.fx.symbolic_trace(served)))
    x = images()
    graph, _ = make_fx(served)(x), plain(x)
    assert_close(graph(x + 1), plain(x + 1))
    assert_stored(stored(), plain)


def test_func_grad_counts_a_batch_only_with_the_nets_own_buffers(pair, stored):
    x, lent, gradients = images(), checkpoint_of(conv_net()), []
    for net in pair:

        def loss(parameters, buffers, net=net):
            return functional_call(net, (parameters, buffers), x).sin().sum()

        parameters, own = dict(net.named_parameters()), dict(net.named_buffers())
        other = {name: lent[name].clone() for name in own}
        gradients.append([grad(loss)(parameters, buffers) for buffers in (own, other)])

    assert_close(*gradients)
    assert_stored(stored(), pair[0])


def forward_mode(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda net, x: vmap(net)(x.unsqueeze(1)),
        lambda net, x: jacrev(net)(x[:1]),
        lambda net, x: torch.autograd.functional.jacobian(net, x[:1], vectorize=True),
        forward_mode,
    ],
    ids=["vmap", "jacrev", "batched backward", "forward mode"],
)
def test_transforms_of_an_evaluating_net_match(pair, transform):
    x = images()
    assert_close(*(transform(net.eval(), x) for net in pair))


@pytest.mark.parametrize("training", [False, True])
def test_double_backward_matches_through_a_layer_that_runs_twice(pair, stored, training):
    x, results = images(), []
    for net in pair:
        leaf = x.clone().requires_grad_()
        loss = net[4](net.train(training)(leaf).tanh()).sin().sum()
        gradients = torch.autograd.grad(loss, [leaf, net[4].weight], create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
        results.append([leaf.grad, *gradients, *(p.grad for p in net.parameters())])
    assert_close(*results)
    assert_stored(stored(), pair[0])
