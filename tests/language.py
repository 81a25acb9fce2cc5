"""A small language model whose logits dwarf everything else, and a check of one split step."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tightfit
from helpers import allocator_peak, assert_agree, train

VOCABULARY, WIDTH, BATCH, LENGTH = 1024, 16, 4, 128
LOGITS_BYTES = 4 * BATCH * LENGTH * VOCABULARY
_generator = torch.Generator().manual_seed(0)
IDS, LABELS = torch.randint(VOCABULARY, (2, BATCH, LENGTH), generator=_generator)
MASK = torch.rand(BATCH, LENGTH, generator=_generator) > 0.3
MASK[1] = False  # Whole chunks have no label.
MASKED = LABELS.masked_fill(~MASK, -100)
CLASS_WEIGHTS = torch.rand(VOCABULARY, generator=_generator)


def cross_entropy(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


class Language(nn.Module):
    """Returns `finish(self, logits)`, where the logits are `head(self, hidden)`."""

    def __init__(self, finish=lambda _, logits: logits, head=None, **parts):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=int(IDS[0, 0]))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.linear = nn.Linear(WIDTH, VOCABULARY)
        self.finish, self.head = finish, head or (lambda net, hidden: net.linear(hidden))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, ids=IDS):
        return self.finish(self, self.head(self, self.mix(self.embedding(ids)).tanh()))


def with_loss(_, logits):
    return cross_entropy(logits), logits


def compare(model, step, below_bytes=None, budget="min", tolerance=1e-5):
    """A first and a planned step agree with eager, and the planned one stays `below_bytes`."""
    plain, first = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    expected = train(plain, step, 1)
    tightfit.apply(model, budget)
    for _ in range(2):
        model.load_state_dict(first)
        assert_agree(train(model, step, 1), expected, tolerance)
    if below_bytes:
        model.zero_grad()
        assert allocator_peak(model, step) < below_bytes
    return model
