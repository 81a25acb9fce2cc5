"""Small models for ``parallelize``, and a comparison with one process."""

import copy
import dataclasses
import math
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import tightfit
from benchmarks import meter
from tightfit.layouts.batches import Example
from tightfit.layouts.finding import Wishes, schemes_for, traced
from tightfit.layouts.layout import PlacedWeight
from tightfit.layouts.levels import Level, Mesh
from tightfit.layouts.machine import Machine
from tightfit.layouts.menu import Choice
from tightfit.layouts.optimizer import optimizer_costs
from tightfit.layouts.search import Search
from tightfit.record.tensors import size_of, tensors_in


def _text(words, rows, length):
    ids = torch.randint(words, (rows, length))
    return {"input_ids": ids, "labels": ids}


def llama(width=64, depth=2, words=512, rows=4, length=32, **options):
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=8,
        num_key_value_heads=4,
        **options,
    )
    return hf.LlamaForCausalLM(config), _text(words, rows, length)


def gpt2(width=64, depth=2, words=512, rows=4, length=32, dropout=0.0):
    import transformers as hf

    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = hf.GPT2Config(
        vocab_size=words, n_embd=width, n_layer=depth, n_head=4, n_positions=length, **drops
    )
    return hf.GPT2LMHeadModel(config), _text(words, rows, length)


def bert(width=64, depth=2, words=512, rows=4, length=32):
    import transformers as hf

    config = hf.BertConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[::2, -5:] = 0
    batch = _text(words, rows, length) | {"attention_mask": mask, "labels": torch.arange(rows) % 2}
    return hf.BertForSequenceClassification(config), batch


def t5(width=64, depth=2, words=512, rows=4, length=32):
    import transformers as hf

    config = hf.T5Config(
        vocab_size=words,
        d_model=width,
        d_kv=width // 4,
        d_ff=4 * width,
        num_layers=depth,
        num_heads=4,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",  # Rounding can tip a ReLU over, which changes gradients.
        decoder_start_token_id=0,
    )
    labels = {"labels": torch.randint(words, (rows, length // 2))}
    return hf.T5ForConditionalGeneration(config), _text(words, rows, length) | labels


def mlp(width=64, depth=2, rows=4, length=32, words=None):
    pairs = [(nn.Linear(width, 4 * width), nn.Linear(4 * width, width)) for _ in range(depth)]
    model = nn.Sequential(*(part for up, down in pairs for part in (up, nn.GELU(), down)))
    return model, (torch.randn(rows, length, width),)


MODELS = {build.__name__: build for build in (llama, gpt2, bert, t5, mlp)}


def built(name, **sizes):
    torch.manual_seed(0)
    return MODELS[name](**sizes)


def cpus(ranks, bytes_per_second=1e9, **others):
    """A described cluster makes the answer independent of this machine's speed."""
    figures = {
        "node_size": ranks,
        "flops_per_second": 5e10,
        "memory_bytes_per_second": 1e10,
        "node_bytes_per_second": bytes_per_second,
        "network_bytes_per_second": bytes_per_second,
    }
    return tightfit.Cluster(ranks=ranks, device="cpu", **figures | others)


def loss_of(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else model(*batch).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(model, plain, batch, layout, steps=3, tolerance=1e-5):
    """``plain`` takes the whole batch in one process. Errors count against the largest gradient."""
    optimizers = [torch.optim.SGD(own.parameters(), lr=0.01) for own in (model, plain)]
    for _ in range(steps):
        loss, expected = loss_of(model, layout.slice_of(batch)), loss_of(plain, batch)
        loss.backward()
        expected.backward()
        dist.all_reduce(loss := loss.detach() / dist.get_world_size())
        torch.testing.assert_close(loss, expected.detach(), rtol=tolerance, atol=0)
        wanted = {name: w.grad for name, w in plain.named_parameters() if w.grad is not None}
        named = model.named_parameters()
        actual = {name: whole(weight.grad) for name, weight in named if name in wanted}
        scale = max(float(gradient.abs().max()) for gradient in wanted.values())
        torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance * scale)
        for own, optimizer in zip((model, plain), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(own.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def compare(name, budget="1GiB", sizes=None, steps=3, **options):
    model, batch = built(name, **sizes or {})
    plain = copy.deepcopy(model)
    layout = tightfit.parallelize(model, batch, budget, **options)
    assert_trains_alike(model, plain, batch, layout, steps)
    return layout


def search_for(model, batch, cluster, optimizer=None, **wished):
    defaults = Wishes(True, True, False, 0, None, None)
    wishes, machine = dataclasses.replace(defaults, **wished), Machine.described(cluster, True)
    example = Example.of(batch)
    flow, costs = (
        traced(model, example, machine, wishes),
        optimizer_costs(optimizer, machine, False),
    )
    search = Search(flow, example.rows, machine, costs, wishes.split, wishes.activations)
    return search, schemes_for(machine, example.rows, wishes)


def random_layout(model, batch, mesh, seed):
    """Any placement and any level has to train correctly, not only the good ones."""
    choose, ranks = random.Random(seed).choice, math.prod(mesh)
    base = tightfit.find_layout(model, batch, "1GiB", cpus(ranks), tensor_ranks=mesh[2])
    menu = search_for(model, batch, cpus(ranks), tensor_ranks=mesh[2])[0].loads(mesh[2]).menu
    choice = Choice(tuple(map(choose, menu.options)), tuple(map(choose, menu.dims.values())))
    layers = {name: PlacedWeight(own, "") for name, own in menu.placements(choice).items()}
    levels = {name: choose(list(Level)[: 1 + 3 * (mesh[1] > 1)]) for name in base.levels}
    changes = {"mesh": Mesh(*mesh), "layers": layers, "levels": levels, "node_size": 2}
    return dataclasses.replace(base, **changes)


def least_budget(name, sizes, **options):
    try:
        tightfit.parallelize(*built(name, **sizes), 1, **options)
    except tightfit.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("A budget of one byte was accepted.")


def trained_peak(name, sizes, budget, steps=3, **options):
    """The layout, and the kernel's count of the highest step with its weights and its batch."""
    model, batch = built(name, **sizes)
    layout = tightfit.parallelize(model, batch, budget, **options)
    batch, optimizer = layout.slice_of(batch), torch.optim.AdamW(model.parameters())
    own = sum(map(size_of, [*model.parameters(), *model.buffers(), *tensors_in(batch)]))
    start, highest = meter.reset_peak(), 0
    for _ in range(steps):
        meter.reset_peak()
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        highest = max(highest, meter.peak() - start)
    return layout, own + highest
