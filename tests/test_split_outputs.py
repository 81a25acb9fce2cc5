"""A deferred output gives eager's values and gradients, or a clear error, however it is used."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

import tightfit
from helpers import allocator_peak, assert_agree, minimum_bytes
from language import LABELS, LOGITS_BYTES, MASK, Language, compare, cross_entropy, with_loss
from tightfit.split import Deferred


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stepping(use):
    def step(model):
        logits = model()
        assert isinstance(logits, Deferred) == ("forward" in vars(model))
        result = use(logits)
        if isinstance(result, torch.Tensor) and result.requires_grad:
            weights = torch.linspace(1, 2, result.numel()).view(result.shape)
            (result * weights).sum().backward()
        return result.detach() + 0 if isinstance(result, torch.Tensor) else result

    return step


IN_CHUNKS = {
    "metadata": lambda x: [*x.shape, x.ndim, len(x), x.requires_grad, x.is_contiguous()],
    "argmax": lambda x: x.argmax(-1),
    "accuracy": lambda x: (x.detach().float()[:, :-1].argmax(dim=-1) == LABELS[:, 1:]).sum(),
    "topk": lambda x: x.topk(5).values,
    "max": lambda x: x.max(-1).values + x.max(),
    "any": lambda x: x.isnan().any(),
    "numpy names": lambda x: x.sum(axis=-1, keepdims=True).mean(axis=1),
    "sum over some": lambda x: x.square().sum((0, 2)),
    "last token": lambda x: torch.multinomial(x[:, -1].softmax(-1), 1),
    "some tokens": lambda x: x[:, -1, [3, 5]].softmax(-1),
    "one per row": lambda x: x.flatten(0, 1)[torch.arange(LABELS.numel()), LABELS.flatten()],
    "turned": lambda x: x.transpose(0, 1).logsumexp(-1),
    "halves": lambda x: (x[:2] - x[2:]).square().mean(),
    "hook first": lambda x: ((s := x.logsumexp(-1)).register_hook(lambda g: 2 * g), s.mean())[1],
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def written_through_a_view(x):
    x[:, -1].fill_(0)
    return x.logsumexp(-1)


def read_through_a_view(x):
    view = x[:, :-1]
    x.mul_(2)
    return view.logsumexp(-1)


def retaining(x):
    x.retain_grad()
    cross_entropy(x).backward()
    return x.grad


def labels_changed_meanwhile(x):
    labels = LABELS.clone()
    losses = cross_entropy(x.detach() + 0 * x, labels, reduction="none").detach()
    labels.zero_()
    return losses


WHOLE = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "tolist": lambda x: torch.tensor(x[0, :40].tolist()),
    "save": saved_and_loaded,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "print": lambda x: len(str(x.detach())),
    "custom function": lambda x: Doubled.apply(x).logsumexp(-1),
    "script": lambda x: torch.jit.CompilationUnit("def f(x):\n  return x.sin().sum(2)\n").f(x),
    "unknown operator": lambda x: torch.einsum("btv,btv->bt", x, x),
    "across rows": lambda x: x.sort(axis=1).values[..., 0] + x.mean(1)[:, :1],
    "written through a view": written_through_a_view,
    "read through a view": read_through_a_view,
    "data": lambda x: (x.data.mul_(2), x.logsumexp(-1))[1],
    "retain_grad": retaining,
    "loss, then read": lambda x: cross_entropy(x) + x.std(),
    "labels changed": labels_changed_meanwhile,
}


@pytest.mark.parametrize("use", IN_CHUNKS)
def test_uses_that_run_in_chunks(use):
    compare(Language(), stepping(IN_CHUNKS[use]), 3 * LOGITS_BYTES // 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("use", WHOLE)
def test_uses_that_need_the_whole_tensor(use):
    compare(Language(), stepping(WHOLE[use]))


_STEPS = [
    lambda x, d: x.softmax(d),
    lambda x, d: x.log_softmax(dim=d) / 7,
    lambda x, d: x - x.amax(axis=d, keepdims=True),
    lambda x, d: x * x.sigmoid().mean(d, True),
    lambda x, d: x.logsumexp(d, keepdim=True),
    lambda x, d: x.narrow(d, x.shape[d] // 3, (x.shape[d] + 1) // 2),
    lambda x, d: x.chunk(2, axis=d)[-1],
    lambda x, d: x.index_select(d, torch.tensor([0, x.shape[d] - 1, 0])),
    lambda x, d: torch.cat([x, x.cos()], dim=d),
    lambda x, d: x.transpose(0, d),
    lambda x, d: x.unsqueeze(d),
    lambda x, d: x.flatten(0, 1) if x.ndim > 1 else x,
    lambda x, d: x[(slice(None),) * (d % x.ndim) + (slice(None, None, 2),)],
    lambda x, d: x[..., [0, -1]],
    lambda x, d: x + x.detach().sin(),
    lambda x, d: F.dropout(x, 0.2),
    lambda x, d: F.layer_norm(x, x.shape[-1:], eps=1.0),
    lambda x, d: torch.where(torch.arange(x.shape[-1]) % 3 == 0, x, -x).contiguous(),
    lambda x, d: x * torch.linspace(1, 2, len(x)).view(-1, *[1] * (x.ndim - 1)),
    lambda x, d: x.clone().tanh_(),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions(seed):
    def use(x):
        choose = random.Random(seed)
        for _ in range(choose.randint(1, 5)):
            x = choose.choice(_STEPS)(x, choose.choice([-1, -1, choose.randrange(x.ndim)]))
        return x.square().sum(-1) if seed % 2 else x.square().mean()

    compare(Language().double(), stepping(use), tolerance=1e-8)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {}])
def test_logits_read_after_the_optimizers_step_are_those_of_forward(options):
    model = Language(with_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    tightfit.apply(model, "min")
    for _ in range(3):
        with torch.no_grad():
            expected = model()[1]
        loss, logits = model()
        loss.backward()
        optimizer.step()
        assert isinstance(logits, Deferred)
        assert torch.equal(logits.argmax(-1), expected.argmax(-1))
        assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    "write", [lambda w: w.data[5, 3].zero_(), lambda w: w.detach().sub_(w.grad)]
)
def test_any_other_write_to_the_head_makes_reading_an_error(write):
    model = tightfit.apply(Language(with_loss), "min")
    loss, logits = model()
    loss.backward()
    write(model.linear.weight)
    with pytest.raises(RuntimeError, match=r"modified since.*split=False"):
        logits.argmax(-1)


@pytest.mark.parametrize(
    "observe",
    [
        lambda x, _: x.retain_grad(),
        lambda x, _: x.register_hook(print),
        lambda x, loss: torch.autograd.grad(loss, x),
        lambda x, loss: loss.backward(inputs=[x]),
    ],
)
@pytest.mark.parametrize("which", ["logits", "real logits", "losses"])
def test_a_gradient_that_the_loss_went_around_is_refused(observe, which):
    logits = tightfit.apply(Language(), "min")()
    losses = cross_entropy(logits, reduction="none")
    loss = losses[MASK.flatten()].mean() if which == "logits" else losses.mean()
    if which == "real logits":
        logits.std()
    tensor = losses if which == "losses" else logits
    with pytest.raises(RuntimeError, match="before computing the loss"):
        observe(tensor, loss)
    assert type(saved_and_loaded(tensor)) is type(tensor.std()) is torch.Tensor


def test_logits_kept_unread_cost_nothing():
    def step(model):
        loss, logits = model()
        loss.backward()
        return logits

    model = tightfit.apply(Language(with_loss), "min")
    kept = [step(model) for _ in range(2)]
    assert allocator_peak(model, lambda model: kept.append(step(model))) < LOGITS_BYTES / 2
    assert_agree(kept[-1].logsumexp(-1).detach(), kept[0].logsumexp(-1).detach())


def test_making_them_whole_over_the_budget_warns_at_the_users_line():
    model = Language(with_loss)
    tightfit.apply(model, minimum_bytes(model, lambda model: model()[0].backward()))
    logits = model()[1]
    with pytest.warns(UserWarning, match=r"std\(\) needs a whole tensor") as caught:
        logits.std()
    assert caught[0].filename == __file__


def test_nothing_outlives_the_outputs_even_without_the_cyclic_collector():
    hidden = []

    def head(net, h):
        hidden.append(weakref.ref(h.untyped_storage()))
        return net.linear(h)

    model = tightfit.apply(Language(with_loss, head), "min")
    gc.disable()
    try:
        for read in (None, torch.std, lambda x: x.argmax(-1)):
            loss, logits = model()
            loss.backward()
            if read:
                read(logits)
            del loss, logits
            assert hidden[-1]() is None
    finally:
        gc.enable()
