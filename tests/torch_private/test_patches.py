"""Each patch of torch still takes effect. A failure here names the part of torch that has changed."""

import collections
import contextlib
import inspect
import re
import types
from unittest import mock

import pytest
import sympy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor import cudagraph_trees, ir, sizevars
from torch._inductor.cudagraph_trees import CUDAGraphNode, CUDAGraphTreeManager, ExecutionState
from torch._inductor.scheduler import ForeachKernelSchedulerNode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _foreach_utils

from spmd_compiler import SpmdError
from spmd_compiler.torch_private import (
    combo_kernels,
    cuda_graphs,
    data_attribute,
    dtensor,
    inductor,
    patches,
    subclasses,
    tracing,
)
from spmd_compiler.torch_private.traced_subclasses import trace_subclasses_as_plain

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def fake_world():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


# CUDAGraphTreeManager. Recording needs a GPU, so these tests read its source, and run it on mock recordings.


def methods_that_contain(pattern):
    methods = inspect.getmembers(CUDAGraphTreeManager, inspect.isfunction)
    return {name for name, method in methods if re.search(pattern, inspect.getsource(method))}


def test_every_recording_and_replay_goes_through_the_patched_methods():
    assert methods_that_contain(r"\bCUDAGraphNode\(") == {"record_function"}
    assert methods_that_contain(r"(node|child)\.run\(") == {"execute_node", "run_eager"}
    assert methods_that_contain(r"self\.record_function\(") == methods_that_contain(r"self\.execute_node\(") == {"_run"}


@pytest.mark.parametrize(
    "method, parameters",
    [
        ("record_function", ["new_inputs", "function_id"]),
        ("execute_node", ["node", "new_inputs"]),
        ("run_eager", ["new_inputs", "function_id"]),
        ("apply_checkpoint_execution_state_in_allocator", []),
    ],
)
def test_the_manager_takes_the_arguments_that_we_pass(method, parameters):
    assert list(inspect.signature(getattr(CUDAGraphTreeManager, method)).parameters) == ["self", *parameters]


def test_the_manager_keeps_its_recordings_where_we_retire_them():
    assert isinstance(CUDAGraphNode.parent, property) and "id" in cudagraph_trees.WrappedFunction.__annotations__
    for cls, name in ((CUDAGraphTreeManager, "roots"), (CUDAGraphNode, "children")):
        assert re.search(rf"self\.{name}\b.* = defaultdict\(list\)", inspect.getsource(cls.__init__))
    for name in ("graph", "wrapped_function"):
        assert re.search(rf"self\.{name}\b.* = ", inspect.getsource(CUDAGraphNode.__init__))
    assert "self.current_node = node" in inspect.getsource(CUDAGraphTreeManager.record_function)


@pytest.mark.parametrize("answer, result", [(8, "replayed"), (None, "ran")])
def test_a_recording_is_replayed_only_if_the_ranks_agree(answer, result):
    node = mock.Mock(**{"run.return_value": "replayed", "wrapped_function.id": 0})
    node.parent = None
    manager = mock.Mock(path_state=ExecutionState.NONE, **{"run_eager.return_value": "ran"})
    manager.roots, agree = collections.defaultdict(list, {0: [node]}), mock.Mock(return_value=answer)
    with mock.patch.dict(cuda_graphs._captures, {node: (manager, 7)}), cuda_graphs.asking_before_captures(agree):
        assert CUDAGraphTreeManager.execute_node(manager, node, []) == result
    agree.assert_called_once_with("replay 7")
    assert (node in manager.roots[0]) == (result == "replayed")


# The compiled backward


def compiled_step():
    """Run a graph that mutates an input, whose gradient AOTAutograd puts before those of the outputs."""

    def function(state, x):
        state.add_(x)
        return x.sin(), x.cos()

    x = torch.ones(3, requires_grad=True)
    inputs = [x * 2, x]
    return list(torch.compile(function, backend="aot_eager")(*inputs)), [x]


def test_a_compiled_backward_runs_inside_our_context():
    (outputs, inputs), events = compiled_step(), []

    @contextlib.contextmanager
    def context(node, grads, offset):
        events.append((node, offset, [grad.tolist() for grad in grads[offset : offset + 2]]))
        yield
        events.append("left")

    patches.around_backward(outputs, inputs, context)
    (2 * outputs[0] + 3 * outputs[1]).sum().backward()
    assert events == [(outputs[0].grad_fn, 1, [[2.0] * 3, [3.0] * 3]), "left"]
    torch.testing.assert_close(inputs[0].grad, 2 * inputs[0].cos() - 3 * inputs[0].sin())


def test_a_compiled_backward_can_be_skipped():
    outputs, inputs = compiled_step()
    patches.around_backward(outputs, inputs, lambda *_: contextlib.nullcontext())
    patches.skip_backward(patches.compiled_node(outputs, inputs), True)
    assert torch.autograd.grad(outputs[0].sum(), inputs, allow_unused=True) == (None,)


def test_a_backward_that_cannot_be_guarded_is_an_error():
    class Unknown(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(SpmdError, match="Unknown"):
        patches.around_backward([Unknown.apply(x).view(1, 2)], [x], None)


# py_kernels


def traced_ops(function, *shapes):
    with (mode := tracing.new_fake_mode()):
        inputs = [torch.empty(shape) for shape in shapes]
    graph = tracing.trace(function, inputs, mode, {}).graph
    return [node.target for node in graph.nodes if node.op == "call_function"]


def test_a_composite_op_is_traced_by_our_definition():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    before = traced_ops(attend, (1, 2, 4, 8))
    with patches.redefining({aten.scaled_dot_product_attention.default: lambda query, *_, **__: query.sin()}):
        assert traced_ops(attend, (1, 2, 4, 8)) == [aten.sin.default]
    assert traced_ops(attend, (1, 2, 4, 8)) == before != [aten.sin.default]


def test_torchs_python_decomposition_is_set_aside():
    def upsample(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    op = aten.upsample_bilinear2d
    with patches.redefining({op.default: None, op.vec: None}):
        assert traced_ops(upsample, (1, 2, 4, 4)) == [op.default]
    assert op.default not in traced_ops(upsample, (1, 2, 4, 4))


# Inductor


def scheduler_nodes(function, inputs, add_pass):
    """Compile until our pass over the scheduler's nodes has run, and return those nodes."""
    seen = []

    def stop(nodes):
        seen.extend(nodes)
        raise InterruptedError("far enough")

    options = add_pass({"_pre_fusion_custom_pass": stop}) | {"fx_graph_cache": False}
    with pytest.raises(Exception, match="far enough"):
        torch.compile(function, backend=lambda *args: inductor.plain_inductor(*args, options))(*inputs)
    return seen


@pytest.mark.parametrize("add_pass, is_chained", [(inductor.keeping_order_of_calls, True), (dict, False)])
def test_independent_library_calls_are_chained(add_pass, is_chained):
    first, second = scheduler_nodes(lambda x, y: (x @ x, y @ y), [torch.ones(32, 32) for _ in range(2)], add_pass)
    assert (first.get_name() in second.ancestors) == is_chained
    assert (first.get_buffer_names() <= {each.name for each in second.unmet_dependencies}) == is_chained


@pytest.mark.parametrize(
    "add_pass, may_overwrite", [(inductor.protecting_parts_of_concatenations, False), (dict, True)]
)
def test_a_part_of_a_concatenation_is_not_overwritten(add_pass, may_overwrite):
    def function(x):
        part = x @ x
        return torch.cat([part, x @ x.T]), part.sin()

    nodes = scheduler_nodes(function, [torch.ones(32, 32)], add_pass)
    buffers = [each for node in nodes for each in node.get_outputs()]
    parts = [each for each in buffers if isinstance(each.node.get_output_spec(), ir.NonOwningLayout)]
    assert parts and any(user.can_inplace for part in parts for user in part.users) == may_overwrite


def test_combo_kernels_are_grouped_by_our_algorithm():
    scheduler = object()
    with mock.patch.object(combo_kernels, "_groups") as groups, combo_kernels.combining_small_kernels():
        assert ForeachKernelSchedulerNode.group_nodes_for_combo_kernels(scheduler) is groups.return_value
    groups.assert_called_once_with(scheduler)
    for name in ("_default_group_nodes_for_combo_kernels", "combinable_nodes"):
        assert len(inspect.signature(getattr(ForeachKernelSchedulerNode, name)).parameters) == 1


@pytest.mark.parametrize("on_cpu", [True, False])
def test_an_affine_index_is_not_simplified_for_the_cpu(on_cpu):
    row, column = sympy.symbols(f"row{on_cpu} column{on_cpu}", integer=True)  # torch caches by the index
    with mock.patch.object(sizevars, "simplify_index_in_vec_range", side_effect=lambda index, *_: index) as simplify:
        with patches.skipping_affine_simplification(on_cpu):
            assert sizevars.stride_at_vec_range(8 * row + column + 1, row, 16) == 8
        assert simplify.called != on_cpu and sizevars.simplify_index_in_vec_range is simplify


# Dynamo and FX


def test_every_size_is_compiled_beyond_the_recompile_limit():
    sizes = []

    def backend(module, examples):
        patches.allow_specializing(examples)
        sizes.extend(int(each) for each in examples if isinstance(each, torch.SymInt))
        return module

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for size in range(2, 7):
            torch._dynamo.mark_dynamic(x := torch.ones(size), 0)
            compiled(x)
    assert sizes == [2, 3, 4, 5, 6]


class Tagged(torch.Tensor):
    tag = "kept"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(torch.cos if function is torch.sin else function, types, args, kwargs)


@pytest.mark.parametrize("name, traced", [("spmd", torch.sin), ("another", torch.cos)])
def test_a_subclass_is_traced_as_plain_for_our_backend_only(name, traced):
    trace_subclasses_as_plain()
    backend = mock.Mock(side_effect=lambda module, _: module)

    def named(*args):
        return backend(*args)

    named.__name__ = name
    torch.compile(lambda x: torch.sin(x), backend=named)(torch.ones(2).as_subclass(Tagged))
    assert traced in [node.target for node in backend.call_args.args[0].graph.nodes]


@pytest.mark.parametrize("ask", [lambda x: isinstance(x, Tagged), lambda x: hasattr(x, "tag")])
def test_a_question_about_the_subclass_is_put_to_the_real_tensor(ask):
    def spmd(module, _):
        return module

    trace_subclasses_as_plain()
    assert torch.compile(lambda x: (x + 1, ask(x)), backend=spmd)(torch.ones(2).as_subclass(Tagged))[1] is True


def test_fx_leaves_modules_alone_while_one_op_is_traced():
    def is_patched():
        seen, original = [], nn.Module.__call__
        torch.fx.symbolic_trace(lambda x: seen.append(nn.Module.__call__ is not original))
        return seen[0]

    with subclasses.as_at_top_level():
        assert not is_patched()
    assert is_patched()


# Process groups and DTensor. These patches last, so each test has `monkeypatch` restore what they replace.


def test_we_hear_of_a_groups_shutdown(fake_world, monkeypatch):
    monkeypatch.setattr(dist.ProcessGroup, "shutdown", shutdown := mock.Mock())
    monkeypatch.setattr(patches, "_shutdown_callback", None)
    group, heard = dist.group.WORLD, []
    patches.before_shutdown(lambda group: heard.append((group, shutdown.called)))
    dist.destroy_process_group()
    assert heard == [(group, False)] and shutdown.called


def test_ddps_broadcast_goes_through_our_wrapper(fake_world, monkeypatch):
    monkeypatch.setattr(dist, "_broadcast_coalesced", original := mock.Mock())
    dtensor.around_coalesced_broadcasts(wrapper := mock.Mock())
    ddp = types.SimpleNamespace(process_group=dist.group.WORLD)
    nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced(ddp, buffers := [torch.ones(1)], 100)
    assert wrapper.call_args.args[:3] == (original, dist.group.WORLD, buffers)


def replicated_dtensor():
    return DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Replicate()])


def test_torchscript_goes_through_our_wrapper(fake_world, monkeypatch):
    for cls in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        monkeypatch.setattr(cls, "__call__", vars(cls)["__call__"])
    scripts = torch.jit.trace(lambda x: x.sin(), torch.ones(2)), torch.jit.trace(nn.Tanh(), torch.ones(2))
    dtensor.around_torchscript(lambda *_: "wrapped")
    for script in scripts:
        assert script(replicated_dtensor()) == "wrapped" and torch.is_tensor(script(torch.ones(2)))


def test_dtensors_go_through_our_torch_function(fake_world, monkeypatch):
    monkeypatch.setattr(DTensor, "__torch_function__", vars(DTensor)["__torch_function__"])
    x, plain, seen = replicated_dtensor(), torch.ones(2), []

    def function(cls, op, types, args=(), kwargs=None):
        seen.append(op.__name__)
        return plain.bool()

    with mock.patch.dict(DTensor._op_dispatcher._custom_op_handlers):
        dtensor.set_dtensor_torch_function(function)
        results = torch.sin(x), plain == x
    assert seen[0] == "sin" and len(seen) == 2 and [type(each) for each in results] == [torch.Tensor] * 2


def test_a_loss_module_goes_through_our_wrapper(monkeypatch):
    monkeypatch.setattr(nn.modules.loss._Loss, "_compiled_call_impl", None)
    dtensor.around_losses(lambda loss, args, kwargs: loss(*args, **kwargs) + 10)
    assert nn.L1Loss()(torch.ones(2), torch.zeros(2)) == 11


def test_assigning_a_subclass_to_data_converts_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "data", torch.Tensor.data)
    data_attribute.before_setting_data(lambda x, data: torch.full((2,), 5.0))
    x = torch.zeros(2)
    x.data = torch.ones(2).as_subclass(Tagged)
    assert x.data.tolist() == [5, 5]


def test_optimizers_and_clipping_take_an_allowed_subclass_for_foreach(monkeypatch):
    from torch.optim.optimizer import _default_to_fused_or_foreach

    class Allowed(torch.Tensor):
        pass

    def takes_foreach():
        x = torch.ones(2).as_subclass(Allowed)
        return _default_to_fused_or_foreach([x], False)[1], _foreach_utils._has_foreach_support([x], x.device)

    monkeypatch.setitem(
        _default_to_fused_or_foreach.__globals__, "_get_foreach_kernels_supported_devices", lambda: ["cpu"]
    )
    assert takes_foreach() == (False, False)
    dtensor.allow_foreach(Allowed)
    assert takes_foreach() == (True, True)
