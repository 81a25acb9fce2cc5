"""Arguments, the model's identity, the report and the command line."""

import copy
import inspect
import linecache
import pickle
import re
import traceback
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tightfit
from helpers import WIDTH, Net, assert_same_training, batch, one_step, train
from tightfit import cli, demo
from tightfit.options import parse_budget


def test_the_public_names():
    classes = [
        "BudgetError",
        "Cluster",
        "Layout",
        "OffloadError",
        "Report",
        "Verification",
        "VerificationError",
    ]
    functions = [
        "apply",
        "checkpoint",
        "find_layout",
        "offload",
        "parallelize",
        "remove",
        "report",
        "verify",
        "zeropp",
    ]
    assert sorted(tightfit.__all__) == sorted([*classes, *functions, "fx", "policies"])


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (12345, 12345),
        (np.int64(12345), 12345),
        (20e9, 20 * 10**9),
        ("20GiB", 20 * 2**30),
        (" 20 gb\n", 20 * 10**9),
        ("1.5\N{NO-BREAK SPACE}MiB", 3 * 2**19),
        ("\N{FULLWIDTH DIGIT TWO}TiB", 2**41),
        (".5kB", 500),
        ("4096", 4096),
        ("90 %", Fraction(9, 10)),
        ("AUTO", "auto"),
        ("min", "min"),
    ],
)
def test_budgets_as_people_type_them(budget, expected):
    assert parse_budget(budget) == expected


NONSENSE = [0, -1, 0.5, 20.0, float("nan"), float("inf"), True, None, [1], b"1GB", "", "lots", "20"]
NONSENSE += ["-1GB", "0GiB", "0%", "101%", "20G", "1,5 GB", "20 GiB each", "9" * 5000 + "GB"]


@pytest.mark.parametrize("budget", NONSENSE, ids=lambda budget: repr(budget)[:20])
def test_nonsense_budgets_show_a_good_one_and_leave_the_model_untouched(budget):
    model = Net()
    before = dict(vars(model))
    with pytest.raises((TypeError, ValueError), match="20GiB"):
        tightfit.apply(model, budget)
    assert vars(model) == before


@pytest.mark.parametrize(
    "options",
    [
        {"offload": "no such folder"},
        {"offload": ""},
        {"offload": 1},
        {"optimizer": "adam"},
        {"split": 1},
        {"host_limit": "auto"},
    ],
)
def test_other_bad_arguments_are_named_and_keep_the_earlier_budget(options):
    model = tightfit.apply(Net(), "1GiB")
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tightfit.apply(model, "min", **options)
    one_step(model)
    assert tightfit.report(model).budget_bytes == 2**30


@pytest.mark.parametrize("function", [tightfit.apply, tightfit.remove, tightfit.report])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        function("20GiB")


def test_the_model_stays_the_same_model():
    model = Net()
    keys, attributes = list(model.state_dict()), dict(vars(model))
    signature = inspect.signature(model.forward)
    assert tightfit.apply(tightfit.apply(model, "1GiB"), "min") is model
    assert (type(model), list(model.state_dict())) == (Net, keys)
    assert inspect.signature(model.forward) == signature
    one_step(model)
    assert tightfit.report(model).budget_bytes is None
    assert vars(tightfit.remove(tightfit.remove(model))) == attributes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights_under_its_own_budget(clone):
    model = tightfit.apply(Net(), "min", offload=True)
    one_step(model)
    model.zero_grad()
    twin = clone(model)
    one_step(twin)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(parameter.grad is not None for parameter in twin.parameters())
    assert tightfit.report(twin).mode == "cautious"


def test_other_wrappers_of_forward_survive_remove():
    model = Net()
    inner = model.forward = lambda x, forward=model.forward: 2 * forward(x)
    assert tightfit.remove(tightfit.apply(model)).forward is inner
    ours = tightfit.apply(model, 1).forward
    model.forward = lambda x: ours(x)
    assert one_step(tightfit.remove(model)).isfinite()


def test_data_parallel_replicas_are_refused():
    with pytest.raises(RuntimeError, match="DataParallel"):
        tightfit.apply(Net())._replicate_for_data_parallel()


def test_compiling_around_the_model_is_exact():
    def step(model):
        return one_step(torch.compile(model, backend="eager"))

    assert_same_training(Net(), step, budget="min")


def test_compiled_parts_stay_compiled_and_exact():
    part = torch.compile(lambda h: h.sin().tanh(), backend="aot_eager")
    model = tightfit.apply(Net(lambda net, h: part(h)), "min")
    one_step(model)  # It is compiled under the recorder.
    model = assert_same_training(tightfit.remove(model), budget="min")
    assert "CompiledFunction" in tightfit.report(model).code


def test_no_grad_and_inference_run_untouched():
    model = tightfit.apply(Net().eval(), 1)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert model(batch()).isfinite()


def test_a_model_inside_another_follows_the_outer_budget():
    inner = tightfit.apply(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), 1)
    one_step(tightfit.apply(Net(lambda net, h: net.inner(h), inner=inner), "min"))
    assert inner[0].weight.grad is not None


@pytest.mark.parametrize(
    "build", [nn.Identity, nn.Tanh, lambda: nn.Linear(WIDTH, 1), lambda: nn.LazyLinear(3)]
)
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_tiny_models(build, budget):
    results = []
    for apply in (lambda model, _: model, tightfit.apply):
        torch.manual_seed(0)
        model, x = apply(build(), budget), batch().requires_grad_()
        for _ in range(3):
            model(x).sum().backward()
        results.append(x.grad)
    assert torch.equal(*results)


def test_training_under_the_users_own_profiler():
    with torch.profiler.profile() as profile:
        assert_same_training(Net(), budget="min")
    assert any(event.key == "aten::gelu" for event in profile.key_averages())


def test_the_report():
    model = Net()
    with pytest.raises(ValueError, match=r"tightfit\.apply"):
        tightfit.report(model)
    with pytest.raises(ValueError, match="backward pass first"):
        tightfit.report(tightfit.apply(model, "min", split=False))
    train(model, one_step, 2)
    report = tightfit.report(model)
    assert report.bytes_by_kind["weights"] == sum(p.nbytes for p in model.parameters())
    assert report.measured_peak_bytes == pytest.approx(report.predicted_peak_bytes, rel=0.03)
    assert report.plain_seconds < report.predicted_seconds and report.measured_seconds > 0
    assert report.decisions["blocks.0.0"].recompute_bytes == 2 * batch().nbytes
    for word in ("predicted", "measured", "optimizer state", "blocks.0", "recompute"):
        assert word in str(report)
    assert re.search(r"# blocks\.0\.1, helpers\.py:\d+\n.*\n? +\[gelu_\d+\] = run", report.code)


def test_the_reported_code_is_what_runs_and_tracebacks_show_it():
    model = tightfit.apply(Net(depth=12), "min", split=False)
    train(model, one_step, 2)
    model.zero_grad()
    loss = model(batch())
    with torch.no_grad():
        model.blocks[0][0].bias.add_(1)
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    frame = [f for f in traceback.extract_tb(caught.tb) if f.filename.startswith("<tightfit")][-1]
    assert "".join(linecache.getlines(frame.filename)) == tightfit.report(model).code
    assert "run.replay(0, aten.addmm.default" in frame.line


def test_module_names_stay_text_in_generated_code():
    model = Net(lambda net, h: net.odd[name](h).sin())
    name = 'x"""\nraise SystemExit\r\x00 é \\'
    model.odd = nn.ModuleDict({name: nn.Tanh()})
    code = tightfit.report(assert_same_training(model, budget="min")).code
    assert all("#" in line for line in code.splitlines() if "raise SystemExit" in line)
    assert "raise SystemExit" in code


def test_the_demo(capsys, monkeypatch):
    monkeypatch.setattr(demo, "_BATCH", 2)
    for budget, verdict in (("150MiB", "bit-identical"), ("min", "needs splitting")):
        assert cli.main(["demo", "--steps", "3", "--budget", budget]) == 0
        assert verdict in capsys.readouterr().out
    for budget, message in (("plenty", "20GiB"), ("1MiB", "smallest plan needs")):
        assert cli.main(["demo", "--budget", budget]) == 2
        assert message in capsys.readouterr().err


def test_the_readme_example_runs():
    text = (Path(__file__).parents[1] / "README.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    assert tightfit.report(namespace["model"]).mode == "planned"


@pytest.mark.parametrize(
    "page", ["manual.md", "fx.md", pytest.param("compile.md", marks=pytest.mark.thorough)]
)
def test_the_first_example_of_a_page_runs(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    assert all(weight.grad is not None for weight in namespace["model"].parameters())
