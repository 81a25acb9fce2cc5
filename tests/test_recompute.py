"""Each way in which recomputing can change training, checked bit for bit against eager."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tightfit
from helpers import ROWS, WIDTH, CountOps, Net, assert_same_training, batch, one_step


def raw_scale(tensor, factor):
    """A write that torch cannot see, as a Triton kernel's is."""
    array = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    torch.frombuffer(array, dtype=torch.float32).numpy()[:] *= factor


class RawSquare(torch.autograd.Function):
    """Fills its result through a raw pointer, and in backward overwrites what it saved."""

    @staticmethod
    def forward(ctx, x):
        result = x * x
        raw_scale(result, 0.5)
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        raw_scale(x, 2.0)
        return gradient * x / 2


class RawInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raw_scale(x, 0.5)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


@torch.library.custom_op("tightfit_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def write_to_view(net, h):
    h = h * 2
    h[:, ::2].mul_(h[:, 1::2].clone()).tanh_()
    return h.sin()


def write_after_read(net, h):
    scaled = h * 2
    earlier = (scaled + 1).tanh()
    return earlier * scaled.relu_()


def numpy_write(net, h):
    h = h * 2
    earlier = (h + 1).tanh()
    h.detach().numpy()[:] *= 0.5
    return earlier + h.sin()


def lasting_numpy_alias(net, h):
    h = h * 2
    array = h.detach().numpy()
    first = (h + 1).tanh()
    array *= 0.5
    second = (h + 1).tanh()
    array *= 0.5
    return first + second + h.sin()


def lasting_dlpack_alias(net, h):
    h = h.cumsum(0) / ROWS
    alias = torch.from_dlpack(h.detach())
    first = (h + 1).tanh()
    h.detach().mul_(0.5)
    second = (h + alias).tanh()
    alias.mul_(0.5)
    return first + second + (h + 1).tanh()


def ctc_loss(net, h):
    targets, lengths = torch.arange(1, 17).view(4, 4), torch.full((4,), 4)
    scores = h.view(-1, 4, WIDTH).log_softmax(-1)
    return h + F.ctc_loss(scores, targets, 16 * lengths, lengths) / 100


def forward_mode_inside(net, h):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(h, torch.ones_like(h))
        return h + forward_ad.unpack_dual((dual * h.sin()).tanh()).tangent


def raw_write_to_root(net, h):
    root = RawInPlace.apply(h * 2)
    earlier = (root + 1).tanh()
    raw_scale(root, 0.25)
    return earlier + root.sin()


def visible_write_to_root(net, h):
    root = h.cumsum(0) / ROWS
    earlier = (root + 1).tanh()
    return earlier + root.mul_(0.5).sin()


def buffer_written_after_read(net, h):
    h = (h + net.total).tanh()
    net.total += h.detach().mean(0)
    return h


def weight_written_after_read(net, h):
    h = (h + net.bias).tanh()
    net.bias.data.mul_(0.5)
    return h


def filled_piecewise(net, h):
    result = torch.empty_like(h)
    result[: ROWS // 2] = h[: ROWS // 2].sin()
    result[ROWS // 2 :] = h[ROWS // 2 :].cos()
    return result.tanh()


def resized_out(net, h):
    out = h.detach()[:1] * 2
    out.resize_(0)
    torch.mul(h.detach(), 3, out=out)
    return h * out.tanh()


def conjugates(net, h):
    z = torch.complex(h, h.flip(0))
    return (z.conj() * z.sin()).conj().imag.tanh()


def experts(net, h):
    choice = net.router(h).argmax(-1)
    result = torch.zeros_like(h)
    for number, expert in enumerate(net.experts):  # The last expert never gets a token.
        rows = (choice == number).nonzero()[:, 0]
        result.index_add_(0, rows, expert(h[rows]).tanh())
    net.counts += torch.bincount(choice, minlength=3)
    return h + result


def sparse(net, h):
    return torch.sparse.mm(torch.eye(ROWS).to_sparse(), h.tanh()).sin()


def jagged(net, h):
    nested = torch.nested.nested_tensor_from_jagged(h.tanh(), torch.tensor([0, 100, ROWS]))
    return nested.sin().values().cos()


def settings_changed(net, h):
    torch.set_default_dtype(torch.float64)
    try:
        scale = torch.arange(WIDTH) / 7
    finally:
        torch.set_default_dtype(torch.float32)
    return (h * scale).tanh().float()


def inner_gradient(net, h):
    (force,) = torch.autograd.grad(h.tanh().sum(), h, create_graph=True)
    return h + force


def frozen_teacher(net, h):
    with torch.no_grad():
        target = net.blocks[0](h)
    return h * target.sigmoid()


def discarded_branch(net, h):
    net.blocks[0](h).exp()
    return h


def as_images(module):
    return lambda net, h: getattr(net, module)(h.view(4, 16, 16, 16)).reshape(h.shape)


HAZARDS = {
    "dropout": lambda: Net(),
    "private generator": lambda: Net(
        lambda net, h: (h * torch.rand(h.shape, generator=net.random)).tanh(),
        random=torch.Generator().manual_seed(3),
    ),
    "rrelu": lambda: Net(lambda net, h: F.rrelu(h, training=True).tanh()),
    "batch norm": lambda: Net(lambda net, h: net.norm(h).relu_(), norm=nn.BatchNorm1d(WIDTH)),
    "cumulative batch norm": lambda: Net(
        lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH, momentum=None)
    ),
    "batch norm, frozen then live": lambda: Net(
        lambda net, h: net.norm.train()(net.norm.eval()(h).tanh()), norm=nn.BatchNorm1d(WIDTH)
    ),
    "instance norm": lambda: Net(
        as_images("norm"), norm=nn.InstanceNorm2d(16, affine=True, track_running_stats=True)
    ),
    "convolution": lambda: Net(as_images("conv"), conv=nn.Conv2d(16, 16, 3, padding=1)),
    "convolution of a root": lambda: Net(
        lambda net, h: as_images("conv")(net, h.cumsum(1) / WIDTH),
        conv=nn.Conv2d(16, 16, 3, padding=1),
    ),
    "spectral norm": lambda: Net(
        lambda net, h: net.linear(h),
        linear=nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ),
    "lstm": lambda: Net(
        lambda net, h: net.lstm(h.view(16, 16, WIDTH))[0].flatten(0, 1), lstm=nn.LSTM(WIDTH, WIDTH)
    ),
    "custom function": lambda: Net(lambda net, h: RawSquare.apply(h * 0.5).tanh()),
    "custom function on a replay input": lambda: Net(
        lambda net, h: ((x := h * 0.5) + 1).tanh() + RawSquare.apply(x)
    ),
    "custom function in place": lambda: Net(lambda net, h: RawInPlace.apply(h * 2).tanh()),
    "custom operator": lambda: Net(lambda net, h: h * noisy(h.detach()).tanh()),
    "buffer written after read": lambda: Net(buffer_written_after_read, total=torch.zeros(WIDTH)),
    "weight written after read": lambda: Net(
        weight_written_after_read, bias=nn.Parameter(torch.ones(WIDTH))
    ),
    "experts": lambda: Net(
        experts,
        router=nn.Linear(WIDTH, 2),
        experts=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)),
        counts=torch.zeros(3, dtype=torch.long),
    ),
    "own checkpointing": lambda: Net(
        lambda net, h: checkpoint(net.blocks[0], h, use_reentrant=False)
    ),
    "own reentrant checkpointing": lambda: Net(
        lambda net, h: checkpoint(net.blocks[0], h, use_reentrant=True)
    ),
    "random depth": lambda: Net(lambda net, h: h.tanh() if torch.rand(()) < 0.5 else h),
    "vmap": lambda: Net(lambda net, h: torch.vmap(torch.sin)(h.tanh())),
    "broadcast": lambda: Net(lambda net, h: h * h.mean(0, keepdim=True).exp().expand_as(h)),
    **{
        middle.__name__: (lambda middle=middle: Net(middle))
        for middle in (
            write_to_view,
            write_after_read,
            numpy_write,
            lasting_numpy_alias,
            lasting_dlpack_alias,
            ctc_loss,
            forward_mode_inside,
            raw_write_to_root,
            visible_write_to_root,
            filled_piecewise,
            resized_out,
            conjugates,
            sparse,
            jagged,
            settings_changed,
            inner_gradient,
            frozen_teacher,
            discarded_branch,
        )
    },
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_in_the_model(hazard, tightest):
    torch.manual_seed(0)
    report = tightfit.report(assert_same_training(HAZARDS[hazard](), **tightest))
    assert report.predicted_peak_bytes < report.plain_peak_bytes


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_when_everything_fits(hazard):
    torch.manual_seed(0)
    report = tightfit.report(assert_same_training(HAZARDS[hazard](), budget="1GiB"))
    assert "run.replay" not in report.code


def twice_with_retained_graph(model):
    loss = model(batch())
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def partial_then_full(model):
    loss = model(batch())
    (last,) = torch.autograd.grad(loss, model.blocks[-1][0].weight, retain_graph=True)
    loss.backward()
    return last


def gradient_penalty(model):
    x = batch().requires_grad_()
    loss = model(x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()
    return x.grad


def two_forwards_one_backward(model):
    (model(batch()) - model(batch(seed=1)).exp()).backward()


def two_forwards_two_backwards(model):
    first, second = model(batch()), model(batch(seed=1))
    first.backward()
    second.backward()


def accumulation(model):
    for seed in range(3):
        model(batch(seed=seed)).backward()


def input_overwritten(model):
    x = batch()
    model.blocks[0].requires_grad_(False)
    loss = model(x)
    x.numpy()[:] = 0
    loss.backward()


def slice_of_a_data_set(model):
    model.blocks[0].requires_grad_(False)
    model(batch(8 * ROWS)[3 : 3 + ROWS]).backward()


def state_changed_before_backward(model):
    hook = model.blocks[1].register_forward_hook(lambda module, args, output: output.tanh())
    loss = model(batch())
    hook.remove()
    model.eval()
    torch.manual_seed(5)
    loss.backward()
    model.train()


def dropout_rate_changing(model):
    model.blocks[0][2].p *= 1.5
    return one_step(model)


def eval_with_gradients(model):
    return one_step(model.eval())


def autocast_after_no_grad_pass(model):
    with torch.autocast("cpu"):
        model.blocks[1] = model.blocks[0]
        with torch.no_grad():
            model.blocks[2](batch(8))
        model(batch(8)).backward()


def default_dtype_changed_before_backward(model):
    model.middle = lambda net, h: (h * (torch.arange(WIDTH) / 7)).tanh()
    loss = model(batch())
    torch.set_default_dtype(torch.float64)
    try:
        loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)


def side_loss_in_its_own_backward(model):
    stash = []
    model.middle = lambda net, h: (stash.append(h.detach().cumsum(0).tanh()), h)[1]
    hook = model.blocks[2].register_forward_hook(
        lambda module, args, output: stash.append(model.blocks[0](output.detach()).sin().mean())
    )
    model(batch()).backward()
    hook.remove()
    stash[2].backward()
    model.middle = None


def captured_activation_overwritten(model):
    stash = []
    hook = model.blocks[1].register_forward_hook(lambda module, args, output: stash.append(output))
    loss = model(batch())
    hook.remove()
    stash[0].detach().zero_()
    loss.backward()


def saved_tensor_inspected(model):
    loss = model(batch())
    saved = loss.grad_fn.next_functions[0][0]._saved_self
    loss.backward()
    return saved


def batched_backward(model):
    x = batch().requires_grad_()
    return torch.autograd.grad(model(x), x, torch.arange(3.0), is_grads_batched=True)


def earlier_branch_alone(model):
    stash = []
    with model.blocks[1].register_forward_hook(lambda module, args, output: stash.append(output)):
        loss = model(batch())
    stash[0].square().mean().backward(retain_graph=True)
    loss.backward()


def changing_shapes(model):
    for rows in (ROWS, 3 * ROWS, ROWS, 7):
        model(batch(rows)).backward()


LOOPS = [
    twice_with_retained_graph,
    partial_then_full,
    gradient_penalty,
    two_forwards_one_backward,
    two_forwards_two_backwards,
    accumulation,
    input_overwritten,
    slice_of_a_data_set,
    state_changed_before_backward,
    dropout_rate_changing,
    eval_with_gradients,
    autocast_after_no_grad_pass,
    default_dtype_changed_before_backward,
    side_loss_in_its_own_backward,
    captured_activation_overwritten,
    saved_tensor_inspected,
    batched_backward,
    earlier_branch_alone,
    changing_shapes,
]


@pytest.mark.parametrize("step", LOOPS)
def test_hazards_in_the_training_loop(step, tightest):
    torch.manual_seed(0)
    assert_same_training(Net(lambda net, h: h + (h.cumsum(0) / ROWS).tanh()), step, **tightest)


def momentum_teacher(net, h):
    net.teacher.weight.data.lerp_(net.blocks[0][3].weight.data[:, :WIDTH], 0.1)
    return h * net.teacher(h.detach()).sigmoid()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(momentum_teacher, teacher=nn.Linear(WIDTH, WIDTH).requires_grad_(False)),
        lambda: Net(
            lambda net, h: (h + net.table(torch.arange(ROWS))).tanh(),
            table=nn.Embedding(ROWS, WIDTH, max_norm=1.0),
        ),
    ],
)
def test_a_second_forward_may_write_weights_that_the_first_read(build):
    assert_same_training(build(), two_forwards_one_backward, budget="min")


def test_a_large_buffer_may_change_before_backward():
    def step(model):
        loss = model(batch())
        model.queue.add_(1)
        loss.backward()

    model = Net(lambda net, h: (h @ net.queue.clone())[:, :WIDTH].tanh(), queue=batch(4096).t() / 9)
    assert_same_training(model, step, budget="min")


def test_a_weight_written_through_data_before_backward_raises():
    model = tightfit.apply(Net(), "min")
    loss = model(batch())
    model.blocks[0][0].weight.data.mul_(0.999)
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        loss.backward()


def test_the_users_code_runs_once_while_operators_run_again():
    calls = []
    model = tightfit.apply(Net(), "min")
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        model.zero_grad()
        with CountOps() as ops:
            one_step(model)
    assert len(calls) == 3
    assert ops.counts["gelu"] > len(model.blocks)


def test_a_changed_scalar_stays_on_the_plan():
    model = assert_same_training(Net(), dropout_rate_changing, budget="min")
    assert tightfit.report(model).mode == "planned"


def test_an_illegal_in_place_write_still_raises(tightest):
    model = Net(lambda net, h: h.exp().add_(1))
    for candidate in (copy.deepcopy(model), tightfit.apply(model, **tightest)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            one_step(candidate)


@pytest.mark.parametrize("fused", [False, True])
def test_a_weight_stepped_before_backward_raises_instead_of_being_replayed(fused):
    model = tightfit.apply(Net(), "min")
    optimizer = torch.optim.AdamW([block[0].bias for block in model.blocks], fused=fused)
    one_step(model)
    loss = model(batch())
    optimizer.step()
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        loss.backward()


def test_a_weight_freed_before_backward_raises():
    model = tightfit.apply(Net(), "min")
    loss = model(batch())
    model.blocks[0][0].bias.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="or freed"):
        loss.backward()


def test_stepping_each_weight_during_backward_works():
    def step(model):
        def update(parameter):
            torch.optim.SGD([parameter], lr=0.1).step()

        hooks = [p.register_post_accumulate_grad_hook(update) for p in model.parameters()]
        one_step(model)
        for hook in hooks:
            hook.remove()

    assert_same_training(Net(), step, budget="min")


def test_outputs_can_be_resized_afterwards():
    output = tightfit.apply(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), "min")(batch())
    assert output.detach().resize_(2 * ROWS, WIDTH).fill_(1).all()


def test_func_transforms_run_untouched():
    model = Net().eval()
    expected = torch.func.grad(model)(batch())
    assert torch.equal(torch.func.grad(tightfit.apply(model, "min"))(batch()), expected)
