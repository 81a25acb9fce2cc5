"""Each script in `examples/` gives the plain run's results within its budget.

Pretrained models are cut to a layer or two, and the runs to a few short steps.
"""

import copy
import warnings

import accelerate
import lightning
import peft
import pytest
import torch
import transformers as hf

import tightfit
from benchmarks.workflows import NAMES, example
from helpers import Net, allocator_peak, assert_agree, batch
from tightfit.lightning import BudgetCallback

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def gpt2():
    return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its precision for the whole process."""
    accelerate.state.AcceleratorState._reset_state(True)


def with_adapters(model):
    hf.set_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def compare(train, model, share, tolerance=1e-4):
    """Train plainly, and then in `share` of what that took above the weights."""
    results, plain, ours = [], copy.deepcopy(model), copy.deepcopy(model)
    peak = allocator_peak(plain, lambda model: results.append(train(model, None)))
    budget = round(weight_bytes(model) + share * (peak - weight_bytes(model)))
    assert allocator_peak(ours, lambda model: results.append(train(model, budget))) <= budget
    assert results[1] == pytest.approx(results[0], rel=tolerance, abs=tolerance)
    assert tightfit.report(ours).mode != "plain"
    return budget, results[0], plain


def test_every_example_is_tested():
    tested = " ".join(name for name in globals() if name.startswith("test_"))
    assert len(NAMES) == 6 and all(name in tested for name in NAMES)


def test_lora_trainer_with_autocast():
    def train(model, budget):
        return example("lora_trainer").train(model, budget, steps=2, most_words=80)

    # A CPU without bf16 instructions takes minutes for the pretrained width.
    narrow = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_head=2, n_layer=2))
    compare(train, with_adapters(narrow), 0.5, tolerance=5e-3)


@pytest.mark.thorough
def test_lora_trainer_resumes_with_the_budget_applied_before_the_adapters(gpt2, tmp_path):
    def train(model, **options):
        options |= {"steps": 4, "most_words": 50, "bf16": False, "output_dir": tmp_path}
        return example("lora_trainer").train(with_adapters(model), None, **options)

    plain = copy.deepcopy(gpt2)
    expected = train(plain)
    ours = tightfit.apply(copy.deepcopy(gpt2), weight_bytes(gpt2) + 100 * 2**20)
    assert train(ours, resume=tmp_path / "checkpoint-2") == pytest.approx(expected, rel=1e-4)
    assert_agree(dict(ours.state_dict()), dict(plain.state_dict()), 1e-2)
    calls = tightfit.report(ours).calls_by_mode
    assert sum(calls.values()) == 4 and calls["planned"]


@pytest.mark.thorough
def test_lora_sft_with_its_own_checkpointing_and_head(gpt2):
    def train(model, budget):
        return example("lora_sft").train(model, budget, steps=2, most_words=60, bf16=False)

    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        compare(train, gpt2, 1.25)
    assert sum("own gradient checkpointing" in str(one.message) for one in told) == 1


def test_dpo_accelerate(gpt2):
    def train(model, budget):
        return example("dpo_accelerate").train(model, budget, steps=3, most_tokens=48)

    compare(train, with_adapters(copy.deepcopy(gpt2)), 0.4, tolerance=1e-3)


def segmenter():
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[3, 3])
    return example("unet_lightning").Segmenter(hf.ResNetModel(config))


def test_unet_lightning():
    def train(model, budget):
        return example("unet_lightning").train(model, budget, (64, 56, 48, 64), 2, **QUIET)

    model = segmenter()
    budget, losses, plain = compare(train, model, 0.9, tolerance=0)
    assert train(model, budget) == losses
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert tightfit.report(model).calls_by_mode["planned"] >= 4
    assert "training_step" not in vars(model)


def test_lightning_with_manual_optimization():
    class Manual(example("unet_lightning").Segmenter):
        def training_step(self, batch, batch_index):
            loss = super().training_step(batch, batch_index)
            if not self.automatic_optimization:
                self.manual_backward(loss)
                self.optimizers().step()
                self.optimizers().zero_grad()
            return loss

    results = []
    for automatic, budget in ((True, None), (False, "min")):
        model = Manual(segmenter().backbone)
        model.automatic_optimization = automatic
        results.append(example("unet_lightning").train(model, budget, (32, 32), 2, **QUIET))
    assert results[0] == results[1] and tightfit.report(model).calls_by_mode["planned"]


def test_the_callback_checks_its_arguments_at_once():
    assert isinstance(BudgetCallback(), lightning.Callback)
    with pytest.raises(ValueError, match="20GiB"):
        BudgetCallback("plenty")


def test_mixture_of_experts():
    script = example("mixture_of_experts")
    compare(lambda model, budget: script.train(model, budget, 4, 128), script.build(64, 4), 0.6)


def test_gradient_penalty():
    script = example("gradient_penalty")
    compare(lambda model, budget: script.train(model, budget, 3, 24), script.build(16), 0.6, 0)


def test_a_lightning_step_that_begins_to_do_more_stays_within_budget():
    class Growing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(depth=6)

        def training_step(self, rows, number):
            return sum(self.net(rows) for _ in range(1 if number < 3 else 8))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(model):
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", **QUIET}
        trainer = lightning.Trainer(max_epochs=1, callbacks=[BudgetCallback(budget)], **options)
        trainer.fit(model, torch.utils.data.DataLoader([batch()] * 5, batch_size=None))

    budget = 4 * allocator_peak(Net(depth=6))
    assert allocator_peak(Growing(), fit) <= budget
