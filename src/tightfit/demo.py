"""Trains one transformer twice, plainly and under a budget, and compares the runs."""

import copy
import inspect
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from . import api
from .record.measure import Cost, Probe
from .units import format_bytes, format_seconds

_BATCH, _LENGTH, _WIDTH, _LAYERS, _BYTE_VALUES = 8, 256, 192, 8, 256
_ROUNDING = 1e-2


class ByteModel(nn.Module):
    """A causal language model over bytes, from torch's own transformer layers."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTE_VALUES, _WIDTH)
        self.positions = nn.Embedding(_LENGTH, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True, norm_first=True)
            for _ in range(_LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _BYTE_VALUES))

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH, device=text.device)
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


@dataclass
class _Run:
    losses: list[float]
    seconds: float
    peak_bytes: int
    gradients: list[Tensor]


def run_demo(budget: str, steps: int, offload: bool | str) -> bool:
    """Print the comparison, and return whether the two runs agreed."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.manual_seed(0)
    plain = ByteModel()
    budgeted = copy.deepcopy(plain).to(device)
    optimizer = torch.optim.AdamW(budgeted.parameters())
    api.apply(budgeted, budget, optimizer=optimizer, offload=offload)
    size = sum(parameter.numel() for parameter in plain.parameters())
    print(f"Training a transformer of {size / 1e6:.1f}M parameters on {device.type}.")

    with tqdm(total=2 * (steps + 1), unit="step", leave=False) as progress:
        ours = _train(budgeted, optimizer, steps, progress, "tightfit")
        split = api.report(budgeted).bytes_by_kind["activations split"] > 0
        del optimizer
        api.remove(budgeted).cpu()
        theirs = _train(
            plain.to(device), torch.optim.AdamW(plain.parameters()), steps, progress, "plain"
        )

    print(f"\n{'':22}{'peak':>12}{'step time':>12}{'loss':>22}")
    for title, run in (("plain", theirs), (f"budget={budget}", ours)):
        losses = f"{run.losses[0]:.4f} -> {run.losses[-1]:.4f}"
        print(
            f"{title:22}{format_bytes(run.peak_bytes):>12}{format_seconds(run.seconds):>12}{losses:>22}"
        )
    print(
        f"\n{ours.peak_bytes / theirs.peak_bytes:.0%} of the memory, "
        f"in {ours.seconds / theirs.seconds:.2f} times the time."
    )
    pairs = zip(ours.gradients, theirs.gradients, strict=True)
    difference = max(float((a - b).abs().max()) for a, b in pairs)
    if difference == 0 and ours.losses == theirs.losses:
        print(f"Every loss and all {len(ours.gradients)} final gradients are bit-identical.")
        return True
    share = difference / max(float(gradient.abs().max()) for gradient in theirs.gradients)
    print(f"After {steps + 1} steps, gradients differ by up to {share:.2g} of the largest.")
    if split:
        print("This budget needs splitting, which reorders sums. Steps compound that rounding.")
        return share < _ROUNDING
    # Some CUDA kernels add in a different order each time, with or without tightfit.
    return device.type == "cuda" and difference < 1e-3


def _train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    steps: int,
    progress: "tqdm[Any]",
    title: str,
) -> _Run:
    device = next(model.parameters()).device
    corpus = torch.tensor(list(inspect.getsource(statistics).encode()))
    torch.manual_seed(1)
    progress.set_description(title)
    losses = []

    def step() -> None:
        starts = torch.randint(len(corpus) - _LENGTH - 1, (_BATCH, 1))
        loss = model(corpus[starts + torch.arange(_LENGTH + 1)].to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.update()

    seconds = []
    for _ in range(steps):
        optimizer.zero_grad()
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)

    # One more step, for the peak as torch's allocator sees it, which knows nothing of our ledger.
    optimizer.zero_grad()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cost = Cost()
    Probe(device).measure(cost, step)
    parameters = list(model.parameters())
    weights_and_state = 3 * sum(parameter.nbytes for parameter in parameters)
    gradients = [p.grad.cpu() for p in parameters if p.grad is not None]
    peak = weights_and_state + (cost.peak_bytes or 0)
    return _Run(losses, statistics.median(seconds[2:]), peak, gradients)
