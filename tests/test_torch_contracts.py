"""The facts about torch that tightfit relies on. A failure here explains failures elsewhere."""

import contextlib
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tightfit import _torch
from tightfit.record import operators
from tightfit.record.operators import facts_of

aten = torch.ops.aten


def test_a_storages_python_object_lives_exactly_as_long_as_its_tensors():
    tensor = torch.ones(3)
    reference = weakref.ref(tensor.untyped_storage())
    assert reference() is tensor.t().untyped_storage()
    storage = reference()
    assert _torch.has_tensors(storage)
    del tensor
    assert not _torch.has_tensors(storage)
    del storage
    assert reference() is None


@pytest.mark.parametrize(
    ("use", "trips"),
    [
        (lambda t: t.data_ptr(), True),
        (lambda t: t.numpy(), True),
        (lambda t: t.__dlpack__(), True),
        (lambda t: t[1:].data.add_(1), True),
        (lambda t: _torch.disarm(t.untyped_storage()), True),
        (lambda t: t.sin() @ t, False),
        (lambda t: t.tolist(), False),
        (_torch.read_only_address, False),
    ],
)
def test_the_tripwire_fires_on_writable_pointers_only_and_moves_nothing(use, trips):
    tensor = torch.ones(3)
    address = tensor.data_ptr()
    _torch.arm(tensor)
    use(tensor)
    assert _torch.is_armed(tensor) != trips
    assert _torch.read_only_address(tensor[1:]) == address


def test_a_numpy_array_leaves_its_mark_on_the_storage():
    tensor = torch.ones(3)
    tensor.numpy()
    assert not tensor.untyped_storage().resizable()


def test_an_emptied_alias_still_counts_writes():
    tensor = torch.ones(3)
    watch = tensor.detach()
    watch.data = torch.empty(0)
    tensor.add_(1)
    assert _torch.version(watch) == 1
    storage = tensor.untyped_storage()
    del tensor
    assert not _torch.has_tensors(storage)


def test_what_autograd_tells_hooks():
    seen = {}

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen["outside"] = _torch.outside_custom_forward()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            seen["inside"] = _torch.is_custom(_torch.running_node()), _torch.retains_graph()
            seen["running"] = _torch.backward_id() >= 0
            _torch.after_backward(lambda: seen.update(finished=True))
            return gradient

    def pack(tensor):
        seen["number"] = _torch.sequence_number() - 1
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = Probe.apply(torch.ones(2, 3, requires_grad=True)).exp()
    assert _torch.gradient_bytes(result.grad_fn) == [24]
    result.sum().backward(retain_graph=True)
    assert seen == {
        "outside": False,
        "inside": (True, True),
        "running": True,
        "finished": True,
        "number": _torch.node_number(result.grad_fn),
    }
    assert _torch.backward_id() == -1 and _torch.outside_custom_forward()


def test_a_swap_reaches_every_reference_to_the_object():
    class Shell(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise AssertionError("it has no data to compute with")

    shell = _torch.tensor_without_data(Shell, (3,), torch.float32, torch.device("cpu"))
    held, real = [shell], torch.ones(3, requires_grad=True).exp()
    node = real.grad_fn
    _torch.swap(shell, real)
    assert type(held[0]) is torch.Tensor and held[0].grad_fn is node


def test_saved_tensor_hooks_can_be_switched_off_and_come_back():
    with torch.autograd.graph.saved_tensors_hooks(print, repr):
        with _torch.only_saved_tensor_hooks(None):
            assert _torch.innermost_saved_tensor_hooks() is None
        assert _torch.innermost_saved_tensor_hooks() == (print, repr)


def test_attention_on_a_cpu_is_fused_unless_it_has_dropout():
    query = torch.randn(1, 2, 8, 4)
    for p in (0.0, 0.1):
        given = query, query, query, None, p, False
        assert _torch.attention_is_unfused(*given, scale=None, enable_gqa=False) == bool(p)


def test_the_allocation_log_sees_frees_across_a_compaction():
    assert _torch.start_cpu_allocation_log()
    tensor = torch.empty(1000)
    with _torch.compactable_cpu_allocation_log(owned=True):
        _torch.compact_cpu_allocation_log()
    del tensor
    assert list(_torch.stop_cpu_allocation_log()) == [4000, -4000]
    _torch.compact_cpu_allocation_log()
    assert not torch.autograd._profiler_enabled()


def test_the_allocation_log_sees_inside_kernels():
    tensor = torch.ones(256, 1024)
    assert _torch.start_cpu_allocation_log()
    assert not _torch.start_cpu_allocation_log()
    tensor.logsumexp(1)
    assert tensor.nbytes in _torch.stop_cpu_allocation_log()


def test_batch_norm_in_training_ignores_the_running_statistics():
    x, mean, variance = torch.randn(8, 3), torch.randn(3), torch.rand(3)
    with_them = aten.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    without = aten.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(with_them, without, rtol=0, atol=0)


def test_every_operator_that_we_name_exists():
    names = (
        operators._REPLAYABLE | operators._UNDECLARED_VIEWS | operators._UNDECLARED_WRITES.keys()
    )
    assert [name for name in names if not hasattr(aten, name)] == []
    for name in operators._UNDECLARED_WRITES:
        written = [name for _, name in facts_of(getattr(aten, name).default).writes]
        assert written == ["running_mean", "running_var"]


def test_operator_facts():
    assert facts_of(aten.t.default).is_view and facts_of(aten.unsqueeze_.default).is_view
    assert facts_of(aten.bernoulli_.float).random and facts_of(aten.native_dropout.default).random
    assert facts_of(aten._scaled_dot_product_flash_attention.default).random
    assert facts_of(aten.relu_.default).replayable
    for func in (aten.add.out, aten.index_add.default, aten.nonzero.default, aten.resize_.default):
        assert not facts_of(func).replayable and not facts_of(func).is_view


def test_hooks_that_are_set_inside_a_node_last_for_that_node():
    packed = []
    x = torch.ones(3, requires_grad=True)
    outer = x.sin().sin()
    outer.grad_fn.register_prehook(
        lambda _: _torch.hook_running_node(lambda t: (packed.append(t), t)[1], lambda t: t)
    )
    torch.autograd.grad(outer.sum(), x, create_graph=True)
    assert 0 < len(packed) <= 3 and _torch.innermost_saved_tensor_hooks() is None


def test_a_diverted_checkpoint_calls_its_function_once_inside_its_forward_context():
    events = []

    def contexts():
        stack = contextlib.ExitStack()
        stack.callback(events.append, "left")
        return stack, None

    def function(x):
        events.append("ran")
        return x.sin()

    restore = _torch.divert_checkpoints(lambda: True)
    try:
        x = torch.ones(3, requires_grad=True)
        checkpoint(function, x, use_reentrant=False, context_fn=contexts).sum().backward()
    finally:
        restore()
    assert events == ["ran", "left"]


def test_calling_a_module_looks_its_method_up_on_the_instance():
    module = torch.nn.Identity()
    vars(module)[_torch.CALL_METHOD] = lambda x: x + 1
    assert module(1) == 2


def test_a_selective_context_shows_its_policy():
    def policy(*_):
        return True

    forward, recompute = torch.utils.checkpoint.create_selective_checkpoint_contexts(policy)
    assert _torch.selective_policy(forward) is policy
    assert _torch.selective_policy(recompute) is None


def test_fx_marks_where_the_code_of_each_node_begins():
    graph, pieces = torch.fx.symbolic_trace(lambda x: x.sin().cos()).graph, []
    with graph.on_generate_code(
        lambda _: lambda body: pieces.extend(_torch.code_by_node(body)) or body
    ):
        assert "COUNTER" not in graph.python_code("self").src
    assert len(pieces) == len(graph.nodes) and "cos()" in pieces[2]


def test_composite_operators_can_be_told_and_taken_apart():
    assert _torch.is_composite(aten.linear.default) and not _torch.is_composite(aten.mm.default)
    assert facts_of(aten.to.dtype).may_copy and not facts_of(aten.t.default).may_copy
    assert _torch.run_in_parts(aten.to.dtype, (torch.ones(1), torch.int8), {}).dtype is torch.int8


def test_dynamo_leaves_a_hidden_callback_and_its_callees_alone():
    compiling = []

    def callee(x):
        compiling.append(torch.compiler.is_compiling())
        return x + 1

    hook = _torch.hidden_from_dynamo(lambda x: callee(x) - 1)
    with torch.autograd.graph.saved_tensors_hooks(hook, lambda x: x):
        run = torch.compile(lambda x: x.sin(), backend="eager")
        run(torch.ones(2, requires_grad=True))
    assert compiling == [False]
