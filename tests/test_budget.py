"""The budget holds, as torch's allocator and the kernel see it."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import tightfit
from helpers import (
    ROWS,
    WIDTH,
    Net,
    allocator_peak,
    assert_same_training,
    batch,
    minimum_bytes,
    one_step,
    site_of,
    train,
)
from tightfit.record.measure import Cost, Counters, Probe, read_counters
from tightfit.runtime import limits

LARGE = 8 * ROWS


def large_step(model, rows=LARGE):
    model(batch(rows)).backward()


def peaks(model, step, steps=3):
    result = []
    for _ in range(steps):
        model.zero_grad()
        result.append(allocator_peak(model, step))
    return result


@pytest.mark.parametrize("offload", [False, True])
def test_every_budget_from_the_minimum_up_holds_from_the_first_step(offload):
    model = Net(depth=8)
    low, high = minimum_bytes(model, large_step, offload=offload), peaks(model, large_step, 1)[0]
    assert low < high / 3
    for budget in range(low, high + 1, (high - low) // 5):
        tightfit.apply(model, budget, offload=offload)
        assert max(peaks(model, large_step)) <= budget


@pytest.mark.parametrize("offload", [False, True])
def test_the_predicted_peak_is_the_allocators(offload):
    model = Net(depth=8)
    for budget in ("min", peaks(model, large_step, 1)[0] // 2):
        train(tightfit.apply(model, budget, offload=offload), large_step, 1)
        measured = peaks(model, large_step)[-1]
        assert measured == pytest.approx(tightfit.report(model).predicted_peak_bytes, rel=0.03)


def test_the_error_names_the_place_and_the_next_step_and_leaves_no_trace():
    model = Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(
        tightfit.BudgetError, match=r"peaks in .*(blocks|norm).*Raise the"
    ) as caught:
        one_step(tightfit.apply(model, "100KiB"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert pickle.loads(pickle.dumps(caught.value)).minimum_bytes == caught.value.minimum_bytes


def test_the_minimum_is_the_same_whichever_budget_was_too_small():
    model = Net(depth=8)
    minimum = minimum_bytes(model, large_step)
    with pytest.raises(tightfit.BudgetError) as caught:
        large_step(tightfit.apply(model, minimum * 3 // 4))
    assert caught.value.minimum_bytes == minimum


def test_forwards_alone_cannot_keep_overrunning():
    class TwoOutputs(Net):
        def forward(self, hidden):
            logits = self.blocks[0](hidden)
            return logits.square().mean(), logits

    model = tightfit.apply(TwoOutputs(), 1)
    with pytest.raises(tightfit.BudgetError):
        for _ in range(2):
            model(batch())


def test_the_minimum_covers_a_declared_optimizer():
    model = Net(depth=8)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(tightfit.BudgetError) as caught:
        one_step(tightfit.apply(model, 1, optimizer=optimizer))
    budget = caught.value.minimum_bytes
    state = 2 * sum(parameter.nbytes for parameter in model.parameters())
    tightfit.apply(model, budget, optimizer=optimizer)
    for _ in range(3):
        assert peaks(model, one_step, 1)[0] + state <= budget
        optimizer.step()


def test_an_undeclared_optimizer_counts_once_it_has_stepped():
    model = tightfit.apply(Net(), "min")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        one_step(model)
        optimizer.step()
    kinds = tightfit.report(model).bytes_by_kind
    assert kinds["optimizer state"] == pytest.approx(2 * kinds["weights"], rel=0.01)


def accumulating(model):
    for _ in range(3):
        large_step(model)


def two_graphs(model):
    (model(batch(LARGE)) + model(batch(LARGE, seed=1))).backward()


def clearing_late(model):
    large_step(model)
    loss = model(batch(LARGE))
    model.zero_grad()
    loss.backward()


def retaining(model):
    loss = model(batch(LARGE))
    loss.backward(retain_graph=True)
    loss.backward()


def longer_batch_late(model):
    large_step(model, LARGE // 4)
    large_step(model, LARGE // 4)
    large_step(model)


@pytest.mark.parametrize(
    "step", [accumulating, two_graphs, clearing_late, retaining, longer_batch_late]
)
def test_the_budget_holds_in_other_loops(step):
    model = Net(depth=8)
    budget = peaks(model, large_step, 1)[0] // 2
    assert max(peaks(tightfit.apply(model, budget), step)) <= budget


def test_a_double_backward_raises_or_fits():
    def penalty(model):
        x = batch(LARGE).requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        slope.square().sum().backward()

    model = Net()
    with pytest.raises(tightfit.BudgetError) as caught:
        penalty(tightfit.apply(model, minimum_bytes(model, large_step)))
    budget = caught.value.minimum_bytes
    assert max(peaks(tightfit.apply(model, budget), penalty)) <= budget


@pytest.mark.parametrize("surprise", ["branch", "hoard"])
def test_a_call_that_leaves_its_plan_stays_within_budget(surprise):
    hoard = []

    def middle(net, h):
        if net.surprise == "branch":
            return h.tanh().sin()
        if net.surprise == "hoard":
            hoard.append(h)
        return h

    model = Net(middle, depth=8, surprise=None)
    budget = peaks(model, large_step, 1)[0] * 6 // 10
    peaks(tightfit.apply(model, budget), large_step)
    assert tightfit.report(model).mode == "planned"
    model.surprise = surprise
    assert peaks(model, large_step, 1)[0] <= budget
    assert tightfit.report(model).mode == ("planned" if surprise == "branch" else "cautious")
    model.surprise = None if surprise == "hoard" else surprise
    hoard.clear()
    assert max(peaks(model, large_step)) <= budget
    assert tightfit.report(model).mode == "planned"


def test_one_huge_operator_late_in_a_cautious_forward():
    class Spike(Net):
        def forward(self, hidden):
            for block in self.blocks:
                hidden = hidden + block(hidden)
            return hidden.mean() + hidden.detach().repeat(48, 1).mean()

    model = Spike(depth=3)
    budget = minimum_bytes(model, large_step)
    assert max(peaks(tightfit.apply(model, budget), large_step)) <= budget


def test_recording_is_off_when_everything_fits():
    seen = []
    model = Net(lambda net, h: (seen.append(torch._C._len_torch_dispatch_stack()), h)[1], depth=1)
    train(tightfit.apply(model), one_step, 3)
    assert seen == [1, 0, 0]
    assert tightfit.report(model).mode == "plain"


def test_new_shapes_that_surely_fit_are_not_recorded():
    model = tightfit.apply(Net(), "1GiB")
    large_step(model, 100)
    for rows in (50, 101, 300):
        large_step(model, rows)
        assert tightfit.report(model).mode == "plain"


class Growing(Net):
    """A model whose size does not show in its arguments' shapes."""

    def forward(self, hidden, extent):
        if isinstance(extent, int):
            return super().forward(hidden[:extent])
        return super().forward(hidden[extent if torch.is_tensor(extent) else slice(extent.stop)])


@pytest.mark.parametrize("extent", [int, range, lambda rows: torch.arange(LARGE) < rows])
def test_recording_stays_on_when_a_call_could_grow_unseen(extent):
    model, x = Growing(depth=8), batch(LARGE)
    budget = peaks(model, lambda model: model(x, LARGE).backward(), 1)[0] // 2
    tightfit.apply(model, budget)
    for rows in (8, 8, 8, LARGE):
        assert peaks(model, lambda model: model(x, extent(rows)).backward(), 1)[0] <= budget  # noqa: B023


@pytest.mark.parametrize("bias", [False, True])
def test_outputs_hidden_in_an_object_still_have_their_gradients_counted(bias):
    class Policy(nn.Sequential):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    def step(model):
        model(torch.ones(2, 4, 512)).log_prob(torch.zeros(512)).sum().backward()

    model = Policy(*(nn.Linear(512, 512, bias) for _ in range(4)))
    budget = minimum_bytes(model, step)
    assert max(peaks(tightfit.apply(model, budget), step)) <= budget


def test_many_unrecorded_forwards_switch_recording_back_on():
    model = Net()
    budget = 3 * peaks(model, large_step, 1)[0]
    peaks(tightfit.apply(model, budget), large_step)
    assert tightfit.report(model).mode == "plain"

    def many(model):
        sum(model(batch(LARGE)) for _ in range(6)).backward()

    assert peaks(model, many, 1)[0] <= budget


def test_nothing_is_left_behind_even_without_the_cyclic_collector(tightest):
    model = tightfit.apply(Net(lambda net, h: h.cumsum(0).tanh()), **tightest)
    site = site_of(model)
    gc.collect()
    gc.disable()
    try:
        for backward in (False, True, False, True, False):
            loss = model(batch())
            (holdings,) = map(weakref.ref, site.holdings)
            if backward:
                loss.backward()
                assert holdings() is None
            del loss
            assert holdings() is None
            assert site.ledger.live_bytes == 0
            assert all(s.space.available_bytes() >= s.capacity_bytes - 4096 for s in site.stores)
    finally:
        gc.enable()


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_step_after_an_exception_is_clean(where, failing_step, tightest):
    def interrupt(*_):
        raise KeyboardInterrupt

    def step(model):
        model.steps += 1
        if model.steps - 1 == failing_step:
            block = model.blocks[2]
            register = (
                block.register_forward_hook if where == "forward" else block[0].bias.register_hook
            )
            with register(interrupt), pytest.raises(KeyboardInterrupt):
                one_step(model)
            model.zero_grad()
        return one_step(model)

    model = assert_same_training(Net(steps=0), step, steps=4, **tightest)
    assert tightfit.report(model).mode == "planned"
    assert not torch.autograd._profiler_enabled()


def test_container_limits_bound_the_memory_that_there_is(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/jobs/mine\n")
    for folder, limit in (("jobs", 2**30), ("jobs/mine", "max")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.current").write_text(f"{2**29}\n")
        (tmp_path / folder / "memory.stat").write_text(f"anon 5\ninactive_file {2**28}\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert limits.host_memory() == (2**30, 3 * 2**28)
    assert limits.resolve_host_limit(None) == 3 * 2**25
    assert limits.resolve_host_limit(2**40) == 3 * 2**26
    assert site_of(tightfit.apply(Net(), "50%")).limit.budget_bytes == 2**27


KERNEL_CHECK = """
import sys
sys.path[:0] = ["tests", "."]
from benchmarks import meter
meter.exact_allocator()
import tightfit
from helpers import Net, batch, minimum_bytes
model, x = Net(depth=10), batch(32768)
step = lambda model: model(x).backward()
base = x.nbytes + sum(p.nbytes for p in model.parameters())
plain = meter.peak_during(lambda: step(model))
model.zero_grad()
budget = minimum_bytes(model, step, offload=True)
tightfit.apply(model, budget, offload=True)
for _ in range(3):
    model.zero_grad()
    peak = meter.peak_during(lambda: step(model))
    assert base + peak <= budget < plain / 5, (base, peak, budget, plain)
assert tightfit.report(model).bytes_by_kind["activations offloaded"] > 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_resident_memory_really_falls():
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], check=True, cwd=Path(__file__).parents[1])


def test_garbage_that_is_collected_meanwhile_does_not_hide_a_peak():
    def garbage():
        cycle = [torch.ones(2**16)]
        cycle.append(cycle)

    probe, cost = Probe(torch.device("cpu")), Cost()
    probe.measure(Cost(), garbage)
    probe.start(memory=True)
    gc.collect()
    torch.ones(2**16)
    probe.stop(cost)
    assert cost.peak_bytes in (None, 2**18)


def test_dropout_is_split_under_the_users_profiler():
    with torch.profiler.profile():
        one_step(model := tightfit.apply(Net(), "min"))
    assert tightfit.report(model).bytes_by_kind["activations split"]


def test_cuda_counters_give_an_exact_peak_only_if_they_set_a_record():
    cost = Cost()
    read_counters(cost, Counters(10, 20, 100), Counters(15, 90, 500))
    assert (cost.peak_bytes, cost.loose) == (80, False)
    read_counters(cost, Counters(10, 90, 500), Counters(15, 90, 530))  # Its kernel is tuned now.
    assert (cost.peak_bytes, cost.loose) == (30, True)
    read_counters(cost := Cost(), Counters(10, 90, 0), Counters(15, 90, 0))
    assert cost.peak_bytes is None
