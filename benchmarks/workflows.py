"""The scripts in ``examples/``, plain, checkpointed by hand, and under a budget."""

import contextlib
import importlib
import io
import sys
import time
from pathlib import Path

from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import meter, peers

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = [path.stem for path in sorted(EXAMPLES.glob("*.py")) if "def train(" in path.read_text()]
PLAIN, BY_HAND = "plain", "by hand"
_SHORT = {"unet_lightning": {"sides": (192,), "epochs": 2}}
_OWN_CHECKPOINTING = {"lora_sft": {"activation_checkpointing": False}}
"""What switches it off in the plain form, where a trainer has it on by default."""


def example(name):
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def _train(name, form, before_step, after_step, **options):
    """``form`` is ``PLAIN``, ``BY_HAND`` or a budget. Set-up ends at the first call of a module."""
    script = example(name)
    model = script.build()
    if form == PLAIN:
        options |= _OWN_CHECKPOINTING.get(name, {})
    elif form == BY_HAND and name not in _OWN_CHECKPOINTING:
        peers.checkpoint_blocks(model)

    def begin(*_):
        first.remove()
        before_step(model)

    first = register_module_forward_pre_hook(begin)
    stepped = register_optimizer_step_post_hook(lambda optimizer, *_: after_step(model, optimizer))
    quiet = io.StringIO()
    with stepped, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        script.train(model, None if form in (PLAIN, BY_HAND) else form, **options)


def _warm_up(name):
    _train(name, PLAIN, lambda *_: None, lambda *_: None, **_SHORT.get(name, {"steps": 2}))


def peaks(name, forms):
    """For each form, the highest step: the tensors that it began with, plus its rise in memory."""
    meter.exact_allocator()
    _warm_up(name)
    steps, floor = [], [0]

    def before_step(model, optimizer=None):
        states = optimizer.state.values() if optimizer else ()
        tensors = [*model.parameters(), *model.buffers(), *(t for s in states for t in s.values())]
        for tensor in tensors:
            tensor.detach().sum()  # Weights that are mapped from a file become resident when read.
        tensors += [weight.grad for weight in model.parameters() if weight.grad is not None]
        floor[0] = meter.reset_peak() - sum(tensor.nbytes for tensor in tensors)

    def after_step(model, optimizer):
        steps.append(meter.peak() - floor[0])
        before_step(model, optimizer)

    found = []
    for form in forms:
        steps.clear()
        _train(name, form, before_step, after_step)
        found.append(max(steps))
    return found


def seconds(name, forms):
    """For each form, the time from the end of the second optimizer step to that of the last."""
    meter.caching_allocator()
    _warm_up(name)
    marks, found = [], []
    for form in forms:
        marks.clear()
        _train(name, form, *[lambda *_: marks.append(time.perf_counter())] * 2)
        found.append(marks[-1] - marks[2])
    return found
