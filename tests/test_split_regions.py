"""Heads, losses, MLPs and attention in chunks: the same results, without the whole tensor."""

import copy
import itertools
import random
from contextlib import suppress

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tightfit
from helpers import CountOps, allocator_peak, assert_agree, minimum_bytes, splits_of, train
from language import (
    CLASS_WEIGHTS,
    IDS,
    LABELS,
    LOGITS_BYTES,
    MASK,
    MASKED,
    VOCABULARY,
    WIDTH,
    Language,
    compare,
    cross_entropy,
    with_loss,
)
from tightfit.runtime import route
from tightfit.split.rows import RowReader


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backward(model):
    loss = model()
    (3 * loss).backward()
    return loss


def log_probabilities(logits):
    return logits.log_softmax(-1).gather(-1, LABELS[..., None]).squeeze(-1)


HEADS = {
    "biased": lambda net, h: net.linear(h),
    "tied": lambda net, h: F.linear(h, net.embedding.weight),
    "tied by matmul": lambda net, h: h @ net.embedding.weight.T + net.linear.bias,
    "scaled": lambda net, h: net.linear(h * 0.5).float() / net.mix.bias[0].exp(),
    "soft cap": lambda net, h: (net.linear(h) / 0.3).tanh() * 0.3,
    "in place": lambda net, h: net.linear(h).mul_(2),
    "frozen": lambda net, h: F.linear(h, net.linear.weight.detach()),
    "frozen body": lambda net, h: net.linear(h.detach()),
    "two heads": lambda net, h: torch.cat([net.linear(h)[..., 9:], net.linear(-h)[..., :9]], -1),
}
LOSSES = {
    "shifted": lambda x: F.cross_entropy(
        x[:, :-1].contiguous().view(-1, VOCABULARY), LABELS[:, 1:].flatten()
    ),
    "masked": lambda x: cross_entropy(x, MASKED),
    "all masked": lambda x: cross_entropy(x, torch.full_like(LABELS, -100)),
    "items in batch": lambda x: cross_entropy(x, MASKED, reduction="sum") / torch.tensor(700),
    "smoothed": lambda x: cross_entropy(x, MASKED, label_smoothing=0.1),
    "class weights": lambda x: cross_entropy(x, MASKED, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "token weights": lambda x: (cross_entropy(x, reduction="none") * MASK.flatten()).mean(),
    "classes second": lambda x: F.cross_entropy(x.transpose(1, 2), MASKED),
    "selected rows": lambda x: F.cross_entropy(x[MASK], LABELS[MASK]),
    "nll": lambda x: F.nll_loss(x.log_softmax(-1).flatten(0, 1), MASKED.flatten()),
    "z loss": lambda x: cross_entropy(x) + x.logsumexp(-1).square().mean(),
    "dpo": lambda x: -F.logsigmoid(torch.sub(*log_probabilities(x).mean(axis=1).chunk(2))).mean(),
    "grpo": lambda x: (
        (((p := log_probabilities(x / 0.7)) - p.detach()).exp().clamp(0.8, 1.2) * MASK).sum(1)
        * torch.arange(4)
    ).mean(),
    "entropy": lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(-1)[MASK].mean(),
    "categorical": lambda x: torch.distributions.Categorical(logits=x).log_prob(LABELS).mean(),
    "distillation": lambda x: F.kl_div(
        (x / 2).log_softmax(-1), (3 * x.detach()).softmax(-1), reduction="batchmean"
    ),
    "soft targets": lambda x: F.cross_entropy(f := x.flatten(0, 1), (-f.detach()).softmax(-1)),
}


@pytest.mark.parametrize("head", HEADS)
def test_heads(head):
    compare(Language(lambda _, x: cross_entropy(x, MASKED), HEADS[head]), backward, LOGITS_BYTES)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_inside_and_outside_the_model(loss, inside):
    model = Language(lambda _, x: LOSSES[loss](x)) if inside else Language()
    step = backward if inside else lambda model: backward(lambda: LOSSES[loss](model()))
    compare(model, step, 3 * LOGITS_BYTES // 4)


def test_a_lora_head():
    config = peft.LoraConfig(target_modules=["linear"], lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(Language(lambda _, x: cross_entropy(x)), config)
    compare(model, backward, LOGITS_BYTES)


def test_the_heads_matmul_runs_once_where_the_region_ends_in_a_scalar(monkeypatch):
    model = compare(Language(lambda _, x: cross_entropy(x)), backward)
    rows, addmm = [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda b, x, w: rows.append(len(x)) or addmm(b, x, w))
    backward(model)
    assert len(rows) > 1 and sum(rows) == IDS.numel()


def test_a_tied_embedding_has_one_gradient_buffer():
    model = Language(lambda _, x: cross_entropy(x, LABELS[:1, :8]), HEADS["tied"])
    model.embedding, model.linear = nn.Embedding(64 * VOCABULARY, WIDTH), None

    def step(model):
        return backward(lambda: model(IDS[:1, :8]))

    weight = model.embedding.weight.nbytes
    assert allocator_peak(copy.deepcopy(model), step) > 3.9 * weight
    compare(model, step, 3.7 * weight)
    with CountOps() as ops:
        step(model)
    assert ops.counts["index_add_"] == 1


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.gate = nn.Linear(WIDTH, 1024), nn.Linear(WIDTH, 1024, bias=False)
        self.down, self.qkv = nn.Linear(1024, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.position_bias = nn.Parameter(torch.randn(128))
        self.body = body

    def heads(self, hidden):
        query = self.qkv(hidden).unflatten(-1, (8, -1)).transpose(1, 2)
        return query, query.sin(), query.cos()

    def forward(self):
        hidden = torch.linspace(0, 900, 512 * WIDTH).sin().view(4, 128, WIDTH)
        return self.body(self, hidden).sin().mean()


def written_out(net, h):
    query, key, value = net.heads(h)
    scores = query @ key.mT / 2
    scores += net.position_bias + (~MASK[:, None, None]) * -1e4
    return F.dropout(scores.softmax(-1, dtype=torch.float32).to(h.dtype), 0.1) @ value


def attention(grouped=False, **options):
    def body(net, h):
        query, *others = net.heads(h)
        others = [tensor[:, :2] if grouped else tensor for tensor in others]
        return F.scaled_dot_product_attention(
            query, *others, dropout_p=0.2, enable_gqa=grouped, **options
        )

    return body


BODIES = {
    "mlp": lambda net, h: net.down(F.gelu(net.up(h))),
    "gated mlp": lambda net, h: net.down(F.silu(net.gate(h)) * net.up(h)),
    "mlp with dropout": lambda net, h: net.down(F.dropout(F.relu(net.up(h), inplace=True), 0.3)),
    "fused gate": lambda net, h: torch.mul(*net.up(h).chunk(2, -1)) @ net.down.weight.T[:512],
    "written-out attention": written_out,
    "attention": attention(scale=0.3),
    "causal attention": attention(is_causal=True),
    "masked attention": attention(attn_mask=MASK[:, None, None]),
    "grouped attention": attention(grouped=True, attn_mask=MASK[:, None, None].float()),
}


@pytest.mark.parametrize("body", BODIES)
def test_mlps_and_attention(body):
    model = compare(Block(BODIES[body]), backward, LOGITS_BYTES)
    assert len(splits_of(model)) == 1


def penalty(model):
    (slope,) = torch.autograd.grad(model(), model.mix.weight, create_graph=True)
    slope.square().sum().backward()


def retained(model):
    loss = model()
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def two_forwards(model):
    (model() - 0.5 * model(LABELS)).backward()


def accumulated(model):
    for ids in (IDS, LABELS):
        model(ids).backward()


@pytest.mark.parametrize("step", [penalty, retained, two_forwards, accumulated])
@pytest.mark.parametrize("head", ["biased", "tied"])
def test_other_training_loops(step, head):
    assert splits_of(compare(Language(lambda _, x: cross_entropy(x), HEADS[head]), step))


def test_a_region_inside_the_models_own_checkpoint_is_split():
    def head(net, h):
        return checkpoint(lambda h: cross_entropy(net.linear(h)), h, use_reentrant=False)

    with pytest.warns(UserWarning, match="own gradient checkpointing"):
        assert splits_of(compare(Language(head=head), backward))


def test_nothing_is_deferred_under_another_librarys_hooks():
    def head(net, h):
        with torch.autograd.graph.save_on_cpu():
            return cross_entropy(net.linear(h))

    assert not splits_of(compare(Language(head=head), backward, tolerance=0))


def test_a_compiled_part_reads_a_deferred_tensor():
    loss = torch.compile(cross_entropy, backend="aot_eager")
    compare(Language(lambda _, x: loss(x)), backward)


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_half_precision_error_does_not_grow_with_the_chunks(how, monkeypatch):
    model = Language(lambda _, x: cross_entropy(x.float())).bfloat16()
    exact = copy.deepcopy(model).double()
    backward(exact)
    model = model.float() if how == "autocast" else model

    def error(model):
        with torch.autocast("cpu", enabled=how == "autocast"):
            loss = model()
        (3 * loss).backward()
        pairs = zip(model.linear.parameters(), exact.linear.parameters(), strict=True)
        return max(float((p.grad - e.grad).norm() / e.grad.norm()) for p, e in pairs)

    eager = error(copy.deepcopy(model))
    for rows in (128, 4):
        monkeypatch.setattr(tightfit.graph.Extent, "rows_within", lambda *_, rows=rows: rows)
        split = tightfit.apply(copy.deepcopy(model), "min")
        assert error(split) < 1.2 * eager
        assert splits_of(split)[0].chunks == IDS.numel() // rows


def test_float16_gradients_keep_the_benefit_of_a_loss_scale():
    def step(model):
        with torch.autocast("cpu", torch.float16):
            loss = model()
        (2.0**20 * loss).backward()

    compare(Language(lambda _, x: cross_entropy(x) / 2**10), step, tolerance=5e-3)


def first_loss(model):
    model()[0].backward()


def test_the_budget_decides_whether_to_split_and_how_finely():
    model, chunks = Language(with_loss), []
    expected = train(copy.deepcopy(model), first_loss, 4)
    lowest = minimum_bytes(model, first_loss)
    assert lowest < minimum_bytes(model, first_loss, split=False) / 5
    for budget in (lowest, 2 * LOGITS_BYTES, 7 * LOGITS_BYTES):
        trained = tightfit.apply(copy.deepcopy(model), budget)
        actual = train(trained, first_loss, 4)
        chunks.append(sum(split.chunks for split in splits_of(trained)))
        assert_agree(actual, expected, 1e-4 if chunks[-1] else 0)
        trained.zero_grad()
        assert allocator_peak(trained, first_loss) <= budget
    assert chunks[0] > chunks[1] > chunks[2] == 0


def test_a_step_that_split_too_little_is_refused_and_the_next_one_fits(monkeypatch):
    monkeypatch.setattr(route, "revised_chunks", lambda _, splits, *__: [None] * len(splits))
    model, budget = Language(with_loss), 2 * LOGITS_BYTES
    expected = train(copy.deepcopy(model), first_loss, 1)
    assert_agree(train(tightfit.apply(model, budget), first_loss, 1), expected, 1e-4)
    model.zero_grad()
    with pytest.raises(tightfit.BudgetError):
        first_loss(model)
    for _ in range(3):
        model.zero_grad()
        assert allocator_peak(model, first_loss) <= budget


def test_the_report_shows_what_is_split():
    model = Language(with_loss)
    plain_peak = allocator_peak(copy.deepcopy(model), lambda m: (kept := m())[0].backward() or kept)
    report = tightfit.report(compare(model, first_loss))
    assert report.bytes_by_kind["outputs left uncomputed"] == LOGITS_BYTES
    assert report.decisions[""].split_bytes >= LOGITS_BYTES and report.decisions[""].chunks > 1
    assert report.plain_peak_bytes == pytest.approx(plain_peak, rel=0.1)
    assert "chunks" in str(report)


def test_accumulation_fits_or_is_refused():
    mlp = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))
    model = Language(lambda _, x: cross_entropy(x), lambda net, h: net.linear(net.mlp(h)), mlp=mlp)
    model.linear = nn.Linear(WIDTH, 16 * VOCABULARY)
    lowest, fitted = minimum_bytes(model, backward), []
    for budget in (lowest, lowest * 21 // 20, 2 * lowest):
        model.zero_grad()
        backward(tightfit.apply(model, budget))
        with suppress(tightfit.BudgetError):
            fitted.append(allocator_peak(model, backward) <= budget)
    assert fitted and all(fitted)


_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 2048}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "intermediate_size": 128, "head_dim": 8}
ARCHITECTURES = {
    "gemma2": lambda: hf.Gemma2Config(**_GROUPED),
    "phi3": lambda: hf.Phi3Config(**_GROUPED, pad_token_id=0),
    "neox": lambda: hf.GPTNeoXConfig(**_SIZES, intermediate_size=128),
    "opt": lambda: hf.OPTConfig(**_SIZES, ffn_dim=128, word_embed_proj_dim=32),
    "bloom": lambda: hf.BloomConfig(**_SIZES),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_step_of_other_architectures_holds_any_budget_from_the_minimum_up(name):
    model = hf.AutoModelForCausalLM.from_config(ARCHITECTURES[name](), attn_implementation="eager")

    def step(model):
        loss = model(input_ids=IDS, labels=MASKED, use_cache=False).loss
        loss.backward()
        return loss

    plain_peak = allocator_peak(copy.deepcopy(model), step)
    lowest = minimum_bytes(model, step)
    assert lowest < plain_peak / (2 if name == "bloom" else 3)  # Its GELU is a custom Function.
    compare(model, step, lowest, lowest)
    budget = round(lowest * (plain_peak / lowest) ** random.Random(name).random())
    tightfit.apply(model, budget)
    for _ in range(4):
        model.zero_grad()
        assert allocator_peak(model, step) <= budget


@pytest.mark.parametrize("seed", range(10))
def test_any_run_of_rows_of_any_layout(seed):
    choose = random.Random(seed)
    dims = choose.randint(1, 3)
    tensor = torch.randn([choose.randint(1, 4) for _ in range(dims + 1)])
    tensor = tensor.permute(choose.sample(range(dims + 1), dims + 1))
    flat, reader = tensor.flatten(0, dims - 1), RowReader(tensor, dims)
    for start, stop in itertools.combinations_with_replacement(range(len(flat) + 1), 2):
        assert torch.equal(reader[start:stop], flat[start:stop])
    assert torch.equal(reader[numbers := torch.randperm(len(flat))], flat[numbers])
