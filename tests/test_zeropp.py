"""The parts of zeropp that need no ranks."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tightfit
from ranks import run_ranks
from tightfit.communication import quantize
from tightfit.communication.config import Settings, parse_settings
from tightfit.communication.layout import Layout, Shard
from tightfit.communication.payload import put, take
from tightfit.communication.quantize import BLOCK, decode, decode_sum, encode
from tightfit.communication.sharding import find_blocks
from tightfit.communication.topology import grid_of, node_numbers

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tightfit.zeropp(nn.Linear(2, 2))


def test_importing_tightfit_does_not_import_fsdp():
    code = "import sys, tightfit; sys.exit('torch.distributed.fsdp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def run_example(code):
    namespace = {}
    exec(code, namespace)
    return namespace["loss"].item()


@pytest.mark.parametrize("page", ["zeropp.md", "distributed.md", "parallelize.md"])
def test_the_example_in_the_docs_runs(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    code = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    code = re.sub(r"(?m)^dist\.(init|destroy)_process_group.*$", "", code)
    assert all(0 < loss < 2 for loss in run_ranks(run_example, 2, code))


@pytest.mark.parametrize("node_size", [1, 3, 8, 16])
@pytest.mark.parametrize("nodes", [1, 2, 3, 5])
@pytest.mark.parametrize("scattered", [False, True])
def test_two_hops_deliver_every_shard_to_its_place(node_size, nodes, scattered):
    size = node_size * nodes
    places, owners = [rank // node_size for rank in range(size)], list(range(size))
    if scattered:
        random.Random(size).shuffle(places)
        random.Random(nodes).shuffle(owners)
    grid = grid_of(tuple(owners), node_numbers(places, None))
    assert grid.node_size == node_size
    assert all(len({places[rank] for rank in node}) == 1 for node in grid.nodes)
    assert all(len({places[rank] for rank in rail}) == nodes for rail in grid.rails)

    def gather(groups, rows):
        return {rank: [row for r in g for row in rows[r]] for g in groups for rank in g}

    def exchange_and_sum(groups, rows):
        share = len(rows[0]) // len(groups[0])
        return {
            rank: [[term for r in g for term in rows[r][at * share + n]] for n in range(share)]
            for g in groups
            for at, rank in enumerate(g)
        }

    shards = {rank: [shard] for shard, rank in enumerate(owners)}
    for rows in gather(grid.nodes, gather(grid.rails, shards)).values():
        assert [rows[at] for at in grid.shard_order] == list(range(size))
    order = grid.rail_order
    terms = {rank: [[(rank, shard)] for shard in order] for rank in owners}
    for rank, [total] in exchange_and_sum(grid.rails, exchange_and_sum(grid.nodes, terms)).items():
        assert sorted(total) == [(sender, owners.index(rank)) for sender in range(size)]


def test_a_given_node_size_follows_the_real_hosts():
    assert node_numbers("abababab", 2) == [0, 2, 0, 2, 1, 3, 1, 3]
    assert node_numbers("abcd", 2) == node_numbers("aaaa", 2) == [0, 0, 1, 1]
    assert grid_of((1, 3, 5, 7), node_numbers("aaaabbbb", None)).nodes == ((1, 3), (5, 7))
    with pytest.raises(ValueError, match=r"8, 4 ranks.*node_size=4"):
        grid_of(tuple(range(12)), node_numbers("a" * 8 + "b" * 4, None))


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_each_byte_once_and_no_block_spans_two_weights(seed):
    choose = random.Random(seed).choice
    shards = tuple(
        Shard(choose([0, 1, 63, 64, 65, 640, 999]), choose(DTYPES), choose([1, 1, 0]), n % 5 != 3)
        for n in range(12)
    )
    layout = Layout(shards, 4, 1)
    sizes = [shard.elements * shard.dtype.itemsize * shard.present for shard in shards]
    owners = torch.arange(1, 13, dtype=torch.uint8).repeat_interleave(torch.tensor(sizes))[None]
    rebuilt, homes, blocks = torch.zeros_like(owners), [], 0
    for piece in layout.pieces(2, 1024):
        assert piece.first == blocks and 0 < piece.blocks <= 8
        values = take(owners, piece.spans, torch.uint8)
        for block in values.view(piece.blocks, BLOCK * piece.dtype.itemsize):
            [owner] = set(block.tolist()) - {0}
            assert shards[owner - 1][1:3] == (piece.dtype, True)
        put(rebuilt, piece.spans, values)
        blocks += piece.blocks
        homes += range(piece.kept.start, piece.kept.stop)
    if layout.exact:
        put(rebuilt, layout.exact, take(owners, layout.exact, torch.uint8))
    assert torch.equal(rebuilt, owners) and blocks == layout.blocks
    used = [s.present for s in shards if s.quantized for _ in range(0, s.elements, BLOCK)]
    assert homes == [home for home, present in enumerate(used) if present]


def test_many_aligned_weights_take_one_copy():
    [piece] = Layout((Shard(128, torch.float32, True),) * 100, 8, 1).pieces(1, 2**20)
    assert len(piece.spans) == 1


def sample(dtype, blocks=200):
    generator = torch.Generator().manual_seed(blocks)
    sizes = torch.logspace(-3, 3, blocks).unsqueeze(1)
    return (torch.randn(blocks, BLOCK, generator=generator) * sizes).to(dtype)


def extremes(dtype):
    values, limits = sample(dtype), torch.finfo(dtype)
    values[:3, 7] = torch.tensor([float("inf"), float("-inf"), float("nan")])
    values[3], values[4], values[5] = 0, -limits.max, limits.smallest_normal / 4
    return values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bits", "top"), [(8, 127), (4, 7)])
def test_the_quantiser_rounds_to_the_nearest_step(dtype, bits, top):
    values = sample(dtype)
    codes, scales, _ = encode(values, bits)
    assert codes.nbytes + scales.nbytes == len(values) * (BLOCK * bits // 8 + 2)
    steps = scales.float().unsqueeze(1)
    assert (steps <= values.float().abs().amax(1, keepdim=True) / top * 1.000001).all()
    errors = (decode(codes, scales, torch.float32) - values).abs() / steps
    assert errors[values.abs() <= top * steps].max() <= 0.5001 and errors.max() < 1

    values[:, 32:] = 0
    assert torch.equal(encode(values, bits)[1], encode(values[:, :32].repeat(1, 2), bits)[1])
    assert not decode(*encode(values, bits)[:2], dtype)[:, 32:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [4, 8])
def test_only_blocks_that_are_not_finite_decode_so(dtype, bits):
    before = torch.full((200, BLOCK), 100, dtype=torch.int8)
    for residual in (None, before):
        codes, scales, after = encode(extremes(dtype), bits, residual)
        values = decode(codes, scales, dtype)
        assert not values[:3].isfinite().any() and values[3:].isfinite().all()
        assert not values[3].any()
    assert torch.equal(after[:4], before[:4])


def test_feedback_delivers_what_always_rounds_to_zero():
    values = torch.full((1, BLOCK), 0.1)
    values[0, 0] = 7
    assert not decode(*encode(values, 4)[:2], torch.float32)[0, 1:].any()
    residual, total = torch.zeros(1, BLOCK, dtype=torch.int8), 0
    for _ in range(100):
        codes, scales, residual = encode(values, 4, residual)
        total += decode(codes, scales, torch.float32)
    torch.testing.assert_close(total / 100, values, atol=0.01, rtol=0.01)


def round_trip(values, bits):
    codes, scales, _ = encode(values, bits)
    total = decode_sum(codes.unflatten(0, (2, -1)), scales.view(2, -1))
    return [tensor.cpu() for tensor in (codes, decode(codes, scales, values.dtype), total)]


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def compiler(monkeypatch):
    """Sets the backend that the quantiser is compiled with, on every device."""

    def use(backend):
        stock = torch.compile
        monkeypatch.setattr(quantize, "_compiled_on", {"cpu", "cuda"})
        monkeypatch.setattr(torch, "compile", lambda function: stock(function, backend=backend))

    quantize._compiled.cache_clear()
    torch.compiler.reset()
    yield use
    quantize._compiled.cache_clear()
    torch.compiler.reset()


def test_other_lengths_do_not_recompile(compiler):
    inputs = [sample(torch.bfloat16, blocks) for blocks in (64, 32, 4, 1000, 2)]
    expected = [round_trip(values, 4) for values in inputs]
    compiler(counter := CompileCounterWithBackend("aot_eager"))
    assert_same_bits([round_trip(values, 4) for values in inputs], expected)
    assert counter.frame_count == 3


def test_a_missing_compiler_costs_only_speed(compiler):
    def missing(*_):
        raise FileNotFoundError("cc")

    expected = round_trip(sample(torch.float32), 8)
    compiler(missing)
    with pytest.warns(UserWarning, match="uncompiled") as caught:
        assert_same_bits(round_trip(sample(torch.float32), 8), expected)
    assert sum("uncompiled" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bits"), list(zip(DTYPES, (4, 8, 4), strict=True)))
def test_cuda_gives_the_cpus_bits_compiled_and_eager(dtype, bits, compiler, monkeypatch):
    inputs = [extremes(dtype), sample(dtype, 20000), sample(dtype, 6)]
    expected = [round_trip(values, bits) for values in inputs]
    residual = torch.randint(-127, 128, (200, BLOCK), dtype=torch.int8)
    fed_back = encode(inputs[0], bits, residual)[2]
    compiler(counter := CompileCounterWithBackend("inductor"))
    assert_same_bits([round_trip(values.cuda(), bits) for values in inputs], expected)
    assert counter.frame_count == 3 and "cuda" in quantize._compiled_on
    found = encode(inputs[0].cuda(), bits, residual.cuda())[2].cpu()
    assert (found != fed_back).float().mean() < 0.01
    monkeypatch.setattr(quantize, "_compiled_on", set())
    assert_same_bits([round_trip(values.cuda(), bits) for values in inputs], expected)


def settings(config=None, **options):
    names = ("quantize_weights", "quantize_gradients", "node_local_weights", "error_feedback")
    return parse_settings(
        **dict.fromkeys(names, False) | {"node_size": None} | options, config=config
    )


WEIGHTS, GRADIENTS = "zero_quantized_weights", "zero_quantized_gradients"
PARTITION = "zero_hpz_partition_size"
KEYS = {WEIGHTS: True, PARTITION: 8, GRADIENTS: True}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_deepspeeds_keys(tmp_path, encoding):
    config = {"train_batch_size": "auto", "zero_optimization": {"stage": 3, **KEYS}}
    path = tmp_path / "ds_config.json"
    path.write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    for form in (KEYS, config, path, str(path)):
        assert settings(form) == Settings(8, True, 4, True, False)
    assert settings(KEYS, quantize_gradients=8, node_size=8).quantize_gradients == 8
    off = {WEIGHTS: False, PARTITION: 1, "zeropp_loco_param": None}
    assert settings(off) == settings() == Settings(None, False, 0, False, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize_weights": 8}, "quantize_weights=8 .* True or False"),
        ({"quantize_gradients": 1}, "quantize_gradients=1 .* int4"),
        ({"quantize_gradients": 4.0}, "quantize_gradients=4.0"),
        ({"node_local_weights": "yes"}, "node_local_weights"),
        ({"error_feedback": True}, "Add quantize_gradients=True"),
        ({"node_size": 0}, "node_size=0"),
        ({"node_size": True}, "node_size=True"),
        ({"node_size": 8}, "changes nothing by itself"),
        ({"config": 3}, "dict or a JSON file"),
        ({"config": "no such file.json"}, "no such file.json.* cannot be read"),
        ({"config": {"stage": 3}}, "none of zero_quantized_weights"),
        ({"config": {"zero_optimization": True}}, "zero_optimization=True"),
        ({"config": {"zero_optimization": {"stage": 2, **KEYS}}}, "stage=2 .* the number 3"),
        ({"config": {WEIGHTS: "false"}}, f"{WEIGHTS}='false'.* true or false"),
        ({"config": {PARTITION: "auto"}}, f"{PARTITION}='auto'.* ranks in a node"),
        ({"config": {**KEYS, "zero_quantised_gradient": True}}, f"Write {GRADIENTS}"),
        ({"config": {**KEYS, "zeropp_loco_param": {"err_beta": 0.8}}}, "error_feedback=True"),
        ({"config": {**KEYS, "zero_quantized_nontrainable_weights": True}}, "nontrainable"),
        ({"config": {PARTITION: 4, "zero_optimization": KEYS}}, f"{PARTITION} two values"),
        ({"config": KEYS, "node_size": 4}, f"{PARTITION}=8, but node_size=4"),
        ({"config": {GRADIENTS: False}, "quantize_gradients": 8}, f"{GRADIENTS} turns off"),
        ({"config": {PARTITION: 1}, "node_local_weights": True}, f"{PARTITION} turns off"),
    ],
)
def test_bad_options_are_named_with_the_next_step(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        settings(**options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"stage": 3,\n}', "line 2"),
        (b"[]", "no JSON object"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b'{"zero_quantized_weights": true, "zero_quantized_weights": false}', "given twice"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        settings(tmp_path / "bad.json")


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return x


def linear():
    return nn.Linear(2, 2)


def block():
    return Holder(experts=nn.ModuleList(Holder(up=linear()) for _ in range(2)))


def names_of_blocks(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[found] for found in find_blocks(model)]


def test_blocks_are_found_from_structure():
    def stack():
        return nn.Sequential(block(), block())

    embeddings = {"a": nn.Embedding(2, 2), "b": nn.Embedding(2, 2)}
    nested = nn.ModuleDict({**embeddings, "c": nn.ModuleList([block(), block()])})
    assert names_of_blocks(Holder(x=nested, y=linear())) == ["x.c.0", "x.c.1"]
    assert names_of_blocks(Holder(x=nn.ModuleList([block()]))) == ["x.0"]
    assert names_of_blocks(nn.Sequential(stack(), stack())) == ["0.0", "0.1", "1.0", "1.1"]
    assert names_of_blocks(Holder(x=nn.ModuleList([nn.ModuleList([block()])]))) == ["x.0.0"]
    assert names_of_blocks(nn.Sequential(linear(), nn.ReLU(), linear())) == ["0", "2"]
    assert names_of_blocks(nn.Sequential(linear(), nn.ReLU(inplace=True), linear())) == []
    assert names_of_blocks(Holder(x=nn.ModuleList([linear(), linear()]))) == []


def test_shared_weights_stay_in_one_unit():
    model = Holder(x=nn.ModuleList(Holder(a=linear(), b=linear()) for _ in range(5)), y=linear())
    model.x[0].a.weight = model.y.weight
    model.x[1].a = model.x[2].a
    model.x[3].a.weight = model.x[3].b.weight
    model.x.append(model.x[4])
    assert names_of_blocks(model) == ["x.3", "x.4"]
