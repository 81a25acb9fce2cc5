"""What ``_torch_compile.py`` assumes of torch. A failure here names what a release has changed."""

import pytest
import torch

from tightfit import _torch_compile as private
from tightfit.record.compiled import Compiled
from tightfit.record.operators import facts_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_function_that_is_passed_over_can_switch_the_compiler_off_and_on():
    graphs = []

    def part(x):
        return x.sin()

    @private.passed_over
    def around(x):
        callback = private.swap_callback(None)
        part(x)
        before = len(graphs)
        private.swap_callback(callback)
        part(x)
        return before

    compiled = torch.compile(around, backend=lambda graph, _: graphs.append(graph) or graph)
    assert (compiled(torch.ones(2)), len(graphs)) == (0, 1)


def test_compiled_functions_and_modules_can_be_taken_apart():
    graphs = []
    function = lambda x: x.sin()  # noqa: E731
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    again, original = private.taken_apart(compiled)
    again(lambda x: x.cos())(torch.ones(2))
    assert original is function and len(graphs) == 1 and private.taken_apart(function) is None
    wrapper = torch.compile(module := torch.nn.Linear(2, 2))
    assert private.inner_module(wrapper) is module and not private.is_compiled(module)


def graph_of(function, *inputs):
    seen = []

    def note(graph, given):
        seen.append(graph)
        return private.run_graph(graph, given)

    restore = private.divert_graphs(note)
    try:
        return torch.compile(function)(*inputs), *seen
    finally:
        restore()


def test_a_graph_shows_what_it_writes_and_calls():
    def function(total, x):
        total.add_(1)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    result, graph = graph_of(function, torch.ones(2), torch.ones(1, 1, 4, 8, requires_grad=True))
    compiled = Compiled(graph)
    assert result.grad_fn.name() == private.NODE_NAME and compiled.contents.written == (0,)
    assert ("aten", "_scaled_dot_product_flash_attention_for_cpu") in compiled.contents.calls
    assert facts_of(compiled).replayable


@pytest.mark.parametrize(
    ("line", "options", "words"),
    [
        ("tl.atomic_add(out_ptr0 + x0, tmp0)", {}, "no fixed order"),
        ("aten.index_put_(buf0, [arg1], buf1, True)", {}, "aten.index_put_"),
        ("buf0 = empty_strided_cuda(())", {"cudagraphs": True}, "reduce-overhead"),
        ("inductor_entry = CppWrapperCodeCache.load_pybinding()", {}, "cpp_wrapper"),
    ],
)
def test_what_keeps_a_gpus_graph_from_being_replayed(line, options, words):
    class Graph:
        source_code, fx_kwargs, mutated_input_idxs, device_types = (
            f"def call(args):\n{line}",
            options,
            (),
            ("cuda",),
        )

    facts = facts_of(Compiled(Graph()))
    assert not facts.replayable and words in facts.obstacle
