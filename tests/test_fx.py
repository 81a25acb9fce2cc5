"""`tightfit.fx`: code for annotations, and the solvers that write them."""

import copy
import importlib
import operator
import pickle
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import tightfit
from helpers import ROWS, WIDTH, CountOps, allocator_peak, batch, stored_bytes, train
from tightfit.fx import chen, generate, plan, profile, rotor
from tightfit.fx.stages import linearise
from tightfit.record.storages import Storages
from tightfit.transfer import disk

X = batch(4 * ROWS)
CHECKPOINT, OFFLOAD = "activation_checkpoint", "activation_offload"


class Chain(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x.square().mean()


class Masked(nn.Module):
    def __init__(self, depth=8):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * depth))
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, mask):
        bias, memory = (1 - mask) * -4, (x * self.gain).tanh()
        x = memory * 2
        for first, second in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            x = x + second(F.dropout((first(x) + bias).softmax(-1) * memory))
        return x.square().mean()


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norms[1](self.second(self.relu(self.norms[0](self.first(x)))))
        return self.relu(out.add_(x))


def resnet():
    blocks = (Residual(16) for _ in range(10))
    model = nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model, (torch.randn(8, 3, 34, 34),)


def transformer():
    layers = (nn.TransformerEncoderLayer(WIDTH, 2, 128, batch_first=True) for _ in range(8))
    return nn.Sequential(*layers), (X.view(16, -1, WIDTH),)


MODELS = {
    "chain": lambda: (Chain(24), (X,)),
    "masked": lambda: (Masked(), (X, (X > 0).float())),
    "resnet": resnet,
    "transformer": transformer,
}


def annotated(model=None, **annotations):
    """Each keyword is a node's name, with its checkpoint annotation and then its offload one."""
    traced = fx.symbolic_trace(model or Chain())
    nodes = {node.name: node for node in traced.graph.nodes}
    for name, values in annotations.items():
        values = values if isinstance(values, tuple) else (values,)
        nodes[name].meta.update(zip((CHECKPOINT, OFFLOAD), values, strict=False))
    return traced


NESTED = {
    "layers_0": ([0, 0], True),
    "gelu": [0, 0],
    "layers_1": [0, None],
    "gelu_1": [0, "inner"],
    "layers_2": (None, True),
    "layers_3": (None, [7, False, True]),
    "gelu_3": (1, [7, False, True]),
}
NESTED_CODE = """
def forward(self, x):
    import tightfit
    with tightfit.fx.recording(self, x):
        with tightfit.fx.checkpointed(offload_inputs=True):  # 0
            with tightfit.fx.checkpointed(offload_inputs=True):  # 0, 0
                layers_0 = getattr(self.layers, "0")(x);  x = None
                gelu = torch._C._nn.gelu(layers_0);  layers_0 = None
            layers_1 = getattr(self.layers, "1")(gelu);  gelu = None
            with tightfit.fx.checkpointed():  # 0, 'inner'
                gelu_1 = torch._C._nn.gelu(layers_1);  layers_1 = None
        with tightfit.fx.offloaded(inputs=True, intermediates=False):
            layers_2 = getattr(self.layers, "2")(gelu_1);  gelu_1 = None
        gelu_2 = torch._C._nn.gelu(layers_2);  layers_2 = None
        with tightfit.fx.offloaded(inputs=False, intermediates=True):  # 7
            layers_3 = getattr(self.layers, "3")(gelu_2);  gelu_2 = None
            with tightfit.fx.checkpointed():  # 1
                gelu_3 = torch._C._nn.gelu(layers_3);  layers_3 = None
        square = gelu_3.square();  gelu_3 = None
        mean = square.mean();  square = None
    return mean
"""


def stepper(inputs):
    def step(model):
        loss = model(*(tensor.clone() for tensor in inputs)).square().mean()
        loss.backward()
        return loss

    return step


def assert_same(generated, plain, inputs=(X,)):
    ours, theirs = (train(copy.deepcopy(model), stepper(inputs), 2) for model in (generated, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_code_is_readable_and_the_original_is_left_alone():
    traced = annotated(**NESTED)
    before, generated = traced.code, generate(traced)
    assert generated.code.strip() == NESTED_CODE.strip()
    assert traced.recompile().src == before
    assert all(map(operator.is_, generated.parameters(), traced.parameters()))
    assert list(generated.state_dict()) == list(traced.state_dict())
    assert_same(generated, traced)
    assert_same(tightfit.apply(generated, "min", split=False), traced)


def test_a_graph_with_no_annotation_keeps_its_code():
    traced = annotated(gelu=(None, False), layers_1=([], [0, False, False]))
    assert generate(traced).code == traced.code


@pytest.mark.parametrize(
    ("annotations", "freed"),
    [
        ({"layers_1": 0, "gelu_1": 0}, 1),
        ({"layers_1": 0, "gelu_1": 0, "layers_2": 0, "gelu_2": 0}, 3),
        ({"layers_1": (0, True), "gelu_1": 0}, 2),
        ({"layers_1": (None, True)}, 1),
        *(
            ({name: (None, [0, *flags]) for name in ("layers_1", "gelu_1", "layers_2")}, freed)
            for *flags, freed in [(True, False, 1), (False, True, 2), (True, True, 3)]
        ),
    ],
)
def test_each_annotation_frees_its_tensors(annotations, freed):
    traced = annotated(**annotations)
    plain, ours = (stored_bytes(lambda m=model: m(X)) for model in (traced, generate(traced)))
    assert (plain - ours) / X.nbytes == pytest.approx(freed, abs=0.2)


def reloaded_from_folder(module, folder):
    module.to_folder(folder / "saved_graph")
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("saved_graph").FxModule()
    finally:
        sys.path.pop(0)
        del sys.modules["saved_graph"], sys.modules["saved_graph.module"]


@pytest.mark.filterwarnings("ignore:Was not able to save")
@pytest.mark.parametrize("how", ["copy", "deepcopy", "pickle", "folder"])
def test_it_survives(how, tmp_path):
    traced = annotated(**NESTED)
    generated = generate(traced, to=tmp_path)
    if how == "folder":
        twin = reloaded_from_folder(generated, tmp_path)
    else:
        twin = getattr(copy, how, lambda module: pickle.loads(pickle.dumps(module)))(generated)
        assert "tightfit.fx.checkpointed" in twin.print_readable(print_output=False)
        assert twin.code == twin.recompile().src == generated.code
    assert str(tmp_path) in generated.code
    assert stored_bytes(lambda: twin(X)) < stored_bytes(lambda: traced(X)) / 2
    assert_same(twin, traced)


def test_exported_graphs_and_odd_targets_can_be_pickled():
    class Odd(nn.Module):
        def forward(self, x):
            return F.max_pool1d(x[..., 1:].to(torch.float64), 2).view(x.shape[0], -1).sum()

    traces = fx.symbolic_trace(Odd()), fx.experimental.proxy_tensor.make_fx(Odd())(X)
    for traced in traces:
        list(traced.graph.nodes)[1].meta[CHECKPOINT] = 0
        generated = generate(traced)
        assert torch.equal(pickle.loads(pickle.dumps(generated))(X), Odd()(X))


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"layers_0": 0, "layers_1": 0}, "'layers_1' is in checkpoint region 0, which ended"),
        ({"layers_0": [0, 0], "gelu": [0, 1], "layers_1": [0, 0]}, r"'layers_1' .* \[0, 0\]"),
        ({"gelu": [None, 0]}, "'gelu' has activation_checkpoint"),
        ({"gelu": True}, "'gelu' has activation_checkpoint"),
        ({"gelu": list(range(17))}, "'gelu' is in 17 nested"),
        ({"gelu": (None, [0, True])}, "'gelu' has activation_offload"),
        ({"gelu": (None, "yes")}, "'gelu' has activation_offload"),
        ({"x": 0}, "'x' computes nothing"),
        ({"output": (None, True)}, "'output' computes nothing"),
        ({"layers_0": (0, True), "gelu": (0, False)}, "'gelu' has activation_offload=False"),
        ({"layers_0": (None, [0, True, True]), "gelu": (None, [0, True, False])}, "'gelu' asks"),
        (
            {"layers_0": 0, "gelu": (0, [0, True, True]), "layers_1": (None, [0, True, True])},
            "'gelu' begins offload region 0 inside checkpoint region 0",
        ),
    ],
)
def test_contradictions_name_the_node(annotations, message):
    with pytest.raises(ValueError, match=f"Node {message}"):
        generate(annotated(**annotations))


def test_the_users_text_stays_text():
    class Named(nn.Module):
        def forward(self, tightfit):
            return tightfit.sin().sum()

    traced = annotated(Named(), sin="a\nraise SystemExit  # COUNTER: 0")
    assert torch.equal(generate(traced)(X), X.sin().sum())


def test_the_deepest_nesting_compiles():
    traced = annotated(layers_0=(list(range(16)), [0, True, True]), gelu=(list(range(16)), True))
    assert_same(generate(traced), traced)


@pytest.mark.parametrize("seed", range(20))
def test_random_annotations_train_the_same(seed):
    choose, (model, inputs) = random.Random(seed), MODELS[["masked", "resnet"][seed % 2]]()
    traced, path = fx.symbolic_trace(model), []
    for number, node in enumerate(list(traced.graph.nodes)[len(inputs) : -1]):
        if choose.random() < 0.4:
            path = path[: choose.randint(0, len(path))] + [number] * choose.randint(0, 2)
        node.meta.update({CHECKPOINT: path[:4], OFFLOAD: choose.random() < 0.15 or None})
    assert_same(generate(traced), traced, inputs)


def test_a_copys_thread_may_free_a_storage_at_the_worst_moment(monkeypatch):
    """The next storage then gets the ``id`` of one whose death has not been seen yet."""
    flights, bury, choose = [], Storages.bury, random.Random(0)

    def bury_then_free(storages):
        bury(storages)
        if flights and choose.random() < 0.2:
            buffers, copying = flights.pop(0)
            copying.cancelled() or copying.result()
            buffers.clear()

    monkeypatch.setattr(disk._DiskParcel, "let_go_when_sent", lambda p: flights.append(p._flight))
    monkeypatch.setattr(Storages, "bury", bury_then_free)
    for seed in (2, 3) * 6:
        test_random_annotations_train_the_same(seed)


def peak_bytes(model, inputs):
    """Of a step whose gradients exist already, as the solvers count them."""
    stepper(inputs)(model)
    return allocator_peak(model, stepper(inputs))


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_solvers_hold_any_budget_from_the_minimum_up(name, measure):
    model, inputs = MODELS[name]()
    traced = fx.symbolic_trace(model)
    costs = profile(traced, inputs, measure=measure)
    with pytest.raises(tightfit.BudgetError) as caught:
        rotor(costs, 1)
    lowest, plain = caught.value.minimum_bytes, peak_bytes(traced, inputs)
    assert lowest < 0.6 * plain
    for budget in (lowest, (3 * lowest + plain) // 4, (lowest + 2 * plain) // 3):
        shares = []
        for solver in (rotor, plan):
            solution = solver(costs, budget)
            assert peak_bytes(generate(traced), inputs) <= min(budget, 1.02 * solution.peak_bytes)
            shares.append(solution.recompute_share)
        assert 0 < shares[1] <= shares[0] + 1e-9
    assert_same(generate(traced), traced, inputs)
    assert rotor(costs, 2 * plain).regions == 0
    assert generate(traced).code == traced.code


def test_rotor_nests_to_go_below_chen_which_recomputes_once():
    traced = fx.symbolic_trace(Chain(49))
    costs, peaks, gelus = profile(traced, X), [], []
    for solver in (chen, rotor):
        solution = solver(costs, "min")
        loss = generate(traced)(X)
        with CountOps() as ops:
            loss.backward()
        gelus.append(ops.counts["gelu"])
        peaks.append(solution.peak_bytes - 2 * costs.weight_bytes)
    assert gelus[0] < 49 < gelus[1]
    assert peaks[1] < peaks[0] < 26 * X.nbytes
    with pytest.raises(tightfit.BudgetError):
        chen(costs, solution.peak_bytes)


def test_masks_and_shared_memories_block_no_cut_and_in_place_nodes_join_their_stage():
    model, inputs = MODELS["masked"]()
    assert len(linearise(profile(fx.symbolic_trace(model), inputs))) >= 8
    model, inputs = resnet()
    costs = profile(fx.symbolic_trace(model), inputs)
    starts = [costs.graph.ops[op].module for op in linearise(costs).starts]
    assert [name for name in starts if "first" in name] == [f"_{n}_first" for n in range(1, 11)]
    assert not any("relu" in name or "add" in name for name in starts)


def test_a_collective_joins_the_stage_before_it(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        traced = fx.symbolic_trace(Chain(6))
        name = torch.distributed.group.WORLD.group_name
        for node in [node for node in traced.graph.nodes if node.op == "call_module"]:
            (user,) = node.users
            with traced.graph.inserting_after(node):
                summed = traced.graph.call_function(reshard, (node, name))
            user.replace_input_with(node, summed)
        traced.recompile()
        costs = profile(traced, X)
        starts = [costs.graph.ops[op].module for op in linearise(costs).starts]
        assert len(starts) >= 6 and not any("reshard" in name for name in starts)
    finally:
        torch.distributed.destroy_process_group()


def reshard(x, group):
    operators = torch.ops._c10d_functional
    return x * 0 + operators.wait_tensor(operators.all_reduce(x.detach(), "sum", group))


def test_the_budget_counts_the_optimizer():
    traced = fx.symbolic_trace(Chain(24))
    optimizer = torch.optim.AdamW(traced.parameters())
    plain, stepped = (rotor(profile(traced, X, optimizer=o), "min") for o in (None, optimizer))
    assert stepped.peak_bytes - plain.peak_bytes == 2 * sum(p.nbytes for p in traced.parameters())


@pytest.mark.parametrize("measure", [False, True])
def test_profiling_leaves_no_trace(measure):
    model, inputs = resnet()
    traced = fx.symbolic_trace(nn.Sequential(model, nn.Dropout()))
    before, state = copy.deepcopy(traced.state_dict()), torch.get_rng_state()
    profile(traced, {"input": inputs[0]}, measure=measure)
    torch.testing.assert_close(traced.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None and type(p) is nn.Parameter for p in traced.parameters())


def test_fake_costs_allocate_no_activation():
    traced, huge = fx.symbolic_trace(Chain(8)), torch.zeros(1, WIDTH).expand(2**32, WIDTH)
    assert chen(profile(traced, huge)).plain_peak_bytes > 2**44


def test_bad_input_names_the_next_step():
    class Sparse(nn.Linear):
        def forward(self, x):
            return F.linear(x[x[:, 0] > 0], self.weight).sum()

    traced = fx.symbolic_trace(Sparse(WIDTH, WIDTH))
    with pytest.raises(ValueError, match=r"Node 'getitem_1'.*measure=True"):
        profile(traced, X)
    costs = profile(traced, X, measure=True)
    with pytest.raises(TypeError, match="symbolic_trace"):
        profile(Chain(), X)
    with pytest.raises(TypeError, match="does not fit forward"):
        profile(traced, {"y": X})
    with pytest.raises(TypeError, match=r"fx\.profile"):
        rotor(traced, "1GiB")
    with pytest.raises(ValueError, match="needs a gradient"):
        profile(fx.symbolic_trace(nn.Tanh()), X)
    traced.graph.call_function(print)
    with pytest.raises(ValueError, match="has changed"):
        rotor(costs, "1GiB")
