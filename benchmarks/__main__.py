"""Prints Markdown tables of tightfit beside its peers."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from tightfit import BudgetError

from . import compiled, graphs, layouts, manual, runs, scaling, sharded, simulated, trials, zeropp
from . import gpu as on_gpu
from . import host as on_host
from . import workflows as scripts
from .peers import HAND_TUNED, PEERS
from .workloads import WORKLOADS

MIB = 2**20
_LENGTH_STEP = 256
_FIXED_WORKLOADS = [name for name in WORKLOADS if name != "mixtral"]


def isolated(function, *args):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def compare(options):
    """Each peer, and tightfit with that peer's peak as its budget."""
    header("workload", "peer", "peer: MiB, time", "tightfit", "tightfit with disk")
    for workload in options.workloads:
        peaks, minimum = isolated(trials.peer_peaks, workload, options.device, options.peers)
        row(workload, "eager", f"{peaks.pop('eager') / MIB:.0f}, 1.00", "", "")
        groups = {
            peer: [(peak, disk) for disk in minimum if peak >= minimum[disk]]
            for peer, peak in peaks.items()
        }
        budgets = [budget for group in groups.values() for budget in group]
        measured = isolated(trials.budgeted_peaks, workload, options.device, budgets)
        ours = {key: result.highest for key, result in zip(budgets, measured, strict=True)}
        ratios = isolated(trials.time_ratios, workload, options.device, groups, options.rounds)
        for peer, peak in peaks.items():
            cells = [
                f"{ours[peak, disk] / MIB:.0f}, {ratios[peak, disk]:.2f}"
                if (peak, disk) in ours
                else f"needs {minimum[disk] / MIB:.0f}"
                for disk in (False, True)
            ]
            row(workload, peer, f"{peak / MIB:.0f}, {ratios[peer]:.2f}", *cells)


def sweep(options):
    """Ten budgets from the minimum to eager's peak, alternately without and with the disk."""
    header(
        "workload",
        "minimum MiB",
        "with disk",
        "highest peak / budget",
        "worst prediction",
        "slowest planning",
        "on a plan",
    )
    for workload in options.workloads:
        peaks, minimum = isolated(trials.peer_peaks, workload, options.device, [])
        ladder = trials.sweep_budgets(minimum[False], peaks["eager"])
        budgets = [(minimum[True], True), *((n, bool(at % 2)) for at, n in enumerate(ladder))]
        results = isolated(trials.budgeted_peaks, workload, options.device, budgets)
        usage = [result.highest / n for (n, _), result in zip(budgets, results, strict=True)]
        errors = [result.predicted / result.planned - 1 for result in results]
        row(
            workload,
            *(f"{minimum[disk] / MIB:.0f}" for disk in (False, True)),
            f"{max(usage):.3f}",
            f"{max(errors, key=abs):+.1%}",
            f"{max(result.planning_seconds for result in results):.2f} s",
            f"{sum(result.mode != 'cautious' for result in results)} of {len(results)}",
        )


def smallest(options):
    """``budget="min"`` beside the smallest peak that a peer reaches."""
    header("workload", "gradients", "peer", "tightfit", "with disk", "its share of activations")
    for workload in options.workloads:
        names = ["every block", HAND_TUNED]
        peer = min(isolated(trials.peer_peaks, workload, options.device, names)[0].values())
        budgets = [(None, False), (None, True)]
        results = isolated(trials.budgeted_peaks, workload, options.device, budgets)
        gradients = trials.gradient_bytes(workload)
        peaks = [gradients, peer, *(result.highest for result in results)]
        share = (peaks[-1] - gradients) / (peer - gradients)
        row(workload, *(f"{peak / MIB:.0f}" for peak in peaks), f"{share:.2f}")


def longest(options):
    """The longest sequence in a fixed budget: the peer's by bisection, then multiples of it."""
    budget = options.mib * MIB

    def fits(length, disk):
        peak = isolated(trials.long_peak, options.device, length, budget, disk)
        who = {None: "peer", False: "tightfit", True: "tightfit with disk"}[disk]
        held = peak is not None and peak <= budget
        row(who, length, f"{peak / MIB:.0f}" if peak else "refused", "yes" if held else "no")
        return held

    header("method", "tokens", "peak MiB", "fits")
    low, high = 0, 16 * _LENGTH_STEP
    while fits(high, None):
        low, high = high, 2 * high
    while high - low > _LENGTH_STEP:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle, None) else (low, middle)
    # The peer fails at `high`, so these multiples are lower bounds.
    for disk in (False, True):
        for multiple in options.multiples:
            if not fits(multiple * high, disk):
                break


def planning(options):
    """The time to plan 20,000 operators."""
    header("offload", "planning")
    for disk in (False, True):
        seconds = isolated(trials.deep_planning, options.device, disk)
        row("disk" if disk else "none", f"{seconds:.1f} s")


def _changing(options, workload, disk):
    """A run at the hand-tuned peer's peak."""
    setting = workload, options.device, options.steps or 200
    budget = isolated(runs.peer_peak, *setting)
    peaks = isolated(runs.budgeted_peaks, *setting, budget, disk)
    header("budget", "highest step", "steps over")
    row(f"{budget / MIB:.0f}", f"{max(peaks) / MIB:.0f}", sum(peak > budget for peak in peaks))
    times = isolated(runs.times, *setting, budget, disk)
    header("plain", "peer", "tightfit", "share of the peer's overhead", "planning", "calls")
    row(
        f"{times.plain:.0f} s",
        f"{times.peer / times.plain:.3f}",
        f"{times.ours / times.plain:.3f}",
        f"{(times.ours - times.plain) / (times.peer - times.plain):.2f}",
        f"{times.planning / times.ours:.1%}",
        times.calls_by_mode,
    )


def lengths(options):
    """Random lengths from 64 to 1,024, with the disk."""
    _changing(options, "llama", disk=True)


def experts(options):
    """A mixture of experts whose routing moves as it trains, with no offloading on a CPU."""
    _changing(options, "mixtral", disk=False)


def soak(options):
    """What a long run with changing lengths and the disk holds on to."""
    header("step", "seconds", "resident MiB", "pinned MiB", "spill file MiB", "open files")
    for step, seconds, *sizes, files in isolated(
        runs.soak, options.device, options.steps or 2000, 8
    ):
        row(step, f"{seconds:.0f}", *(f"{nbytes / MIB:.1f}" for nbytes in sizes), files)


def workflows(options):
    """Each example plain and checkpointed by hand, then at that peak and at its own budget."""
    header("example", "plain", "by hand", "tightfit at that peak", "budget", "tightfit in it")
    for name in options.examples:
        forms = [scripts.PLAIN, scripts.BY_HAND]
        peaks = isolated(scripts.peaks, name, forms)
        budgets = [peaks[1], scripts.example(name).BUDGET]
        try:
            peaks += isolated(scripts.peaks, name, budgets)
            refusal = []
        except BudgetError as error:
            budgets, refusal = budgets[1:], [f"needs {error.minimum_bytes / MIB:.0f}"]
            peaks += isolated(scripts.peaks, name, budgets)
        plain, *others = isolated(scripts.seconds, name, forms + budgets)
        pairs = zip(peaks[1:], others, strict=True)
        *cells, last = [f"{peak / MIB:.0f}, {seconds / plain:.2f}" for peak, seconds in pairs]
        row(name, f"{peaks[0] / MIB:.0f}, {plain:.0f} s", *cells, *refusal, budgets[-1], last)


def checkpoint(options):
    """``tightfit.checkpoint`` around every block, beside torch's."""
    header("workload", "policy", "torch: MiB, time", "tightfit")
    for workload in options.workloads:
        peaks = isolated(manual.checkpoint_peaks, workload, options.device)
        ratios = isolated(manual.checkpoint_ratios, workload, options.device, options.rounds)
        for selective in (False, True):
            keys = [(ours, selective) for ours in (False, True)]
            cells = (f"{peaks[key] / MIB:.1f}, {ratios[key]:.2f}" for key in keys)
            row(workload, "selective" if selective else "none", *cells)


def offload(options):
    """``tightfit.offload`` around every block, beside blocking copies of the same tensors."""
    header("workload", "level", "MiB", "blocking: time, waiting", "tightfit", "hidden")
    for workload in options.workloads:
        setting = workload, options.device
        peaks = isolated(manual.offload_peaks, *setting)
        times = isolated(manual.offload_times, *setting, options.rounds, options.threads)
        for level, pairs in times.items():
            (blocking, _), (ours, _) = pairs
            row(
                workload,
                level,
                f"{peaks[level] / MIB:.0f} of {peaks[None] / MIB:.0f}",
                *(f"{ratio:.2f}, {waiting:.3f}" for ratio, waiting in pairs),
                f"{(blocking - ours) / (blocking - 1):.0%}",
            )


def fx(options):
    """Rotor beside every schedule of small chains, and each solver on ResNet-152."""
    matches = [match for seed in range(100) for match in graphs.rotor_matches(seed, 2 + seed % 6)]
    print(f"Rotor equals brute force in {sum(matches)} of {len(matches)} problems.")
    plain, profiling, rows = isolated(graphs.peaks, options.device, options.measure)
    print(f"The plain peak is {plain / MIB:.0f} MiB, and profiling takes {profiling:.1f} s.")
    ratios = isolated(graphs.ratios, options.device, options.measure, options.rounds)
    header("solver", "budget MiB", "solving", "peak MiB", "time")
    for ((solver, budget), (seconds, peak)), ratio in zip(rows.items(), ratios, strict=True):
        cells = budget and f"{budget / MIB:.0f}", seconds and f"{seconds:.2f} s"
        row(solver, *(cell or "" for cell in cells), f"{peak / MIB:.0f}", f"{ratio:.2f}")


def fsdp(options):
    """``apply`` on two FSDP2 ranks, with the hand-tuned peer's peak as its budget."""
    header("workload", "FSDP2 MiB", "hand-tuned: MiB, time", "tightfit", "tightfit with disk")
    for workload in options.workloads:
        plain, others = sharded.compare(workload, options.rounds)
        cells = (f"{peak / MIB:.0f}, {ratio:.2f}" for peak, ratio in others)
        row(workload, f"{plain / MIB:.0f}", *cells)


def traffic(options):
    """The bytes that cross between two nodes of two ranks, with each part of ``zeropp``."""
    header("method", "MiB a step", "of FSDP2's", "of the least for bf16")
    for method, nbytes, *shares in zeropp.traffic():
        row(method, f"{nbytes / MIB:.1f}", *(f"{share:.3f}" for share in shares))


def quality(options):
    """The held-out loss after training with quantised communication."""
    header("seed", "method", "loss", "change")
    for seed in range(options.seeds):
        for method, loss, change in zeropp.quality(options.steps or 300, seed):
            row(seed, method, f"{loss:.4f}", f"{change:+.2%}")


def link(options):
    """Two ranks in network namespaces, on a link of 100 Mbit/s. It needs root."""
    header("method", "steps a second", "of FSDP2's")
    for method, rate, multiple in zeropp.speed(rounds=options.rounds):
        row(method, f"{rate:.2f}", f"{multiple:.2f}")


def quantizer(options):
    """Billions of values a second."""
    header("operation", "eager", "compiled", "seconds to compile")
    for operation, *figures in zeropp.quantizer(options.device):
        row(operation, *(f"{figure:.2f}" for figure in figures))


def parallelize(options):
    """Two ranks: the fastest layout made by hand that fits, and both kinds of search."""

    def cell(result):
        if result is None:
            return "does not fit"
        (way, share), peak, seconds, predicted, layout = result
        if predicted is None:
            return f"{way}, {share:.0%} checkpointed: {peak / MIB:.0f}, {seconds:.2f} s"
        return f"{layout}: {peak / MIB:.0f}, {seconds:.2f} s ({predicted / seconds - 1:+.0%})"

    header(
        "model", "budget MiB", "by hand: MiB, time", "tightfit (error of prediction)", "two stages"
    )
    for name in options.models:
        for budget, results in layouts.beside_peers(name, options.rounds, options.megabits):
            row(name, f"{budget / MIB:.0f}", *map(cell, results))


def clusters(options):
    """Plans for described clusters. Only the time to plan is measured."""
    header("model", "GPUs", "rows", "planning", "mesh", "simulated step", "peak GiB", "may gain")
    for size, share in (("8B", 1), ("8B", 4), ("70B", 1), ("70B", 0.25)):
        seconds, layout = isolated(layouts.large_plan, size, share)
        step, gain = layout.step_seconds, 1 - layout.least_seconds / layout.step_seconds
        cells = f"{seconds:.1f} s", layout.mesh, f"{step:.2f} s", f"{layout.peak_bytes / 2**30:.1f}"
        row(size, layout.ranks, round(layout.ranks * share), *cells, f"{gain:.1%}")


def compiling(options):
    """``torch.compile`` around the model under a budget, at the peak of each compiled peer."""
    header("workload", "plain MiB", "peer", "peer: MiB, time", "tightfit", "tightfit with disk")
    for workload in options.workloads:
        plain, peaks = isolated(compiled.peer_peaks, workload)
        asked = {
            (name, disk): (peak, disk) for name, peak in peaks.items() for disk in (False, True)
        }
        results = isolated(compiled.budgeted_peaks, workload, list(asked.values()))
        ours = dict(zip(asked, results, strict=True))
        groups = {name: [(ours[name, disk][0], disk) for disk in (False, True)] for name in peaks}
        ratios = isolated(compiled.ratios, workload, groups, options.rounds)
        for name, peak in peaks.items():
            cells = [f"{peak / MIB:.0f}, {ratios[name]:.2f}"]
            for budget, disk in groups[name]:
                needs = f"needs {budget / MIB:.0f}: " * (budget != peak)
                cells.append(f"{needs}{ours[name, disk][1] / MIB:.0f}, {ratios[budget, disk]:.2f}")
            title = name if name == compiled.CHECKPOINTED else f"activation_memory_budget={name}"
            row(workload, f"{plain / MIB:.0f}", title, *cells)


def host(options):
    """The host's time on tiny tensors, a step where all fits, and the first steps."""
    operators, plain, added = isolated(on_host.per_operator, options.device, 10 * options.rounds)
    print(f"A plain step has {operators} forward operators and takes {plain * 1e3:.1f} ms.")
    header("way", "added microseconds for each operator")
    for name, seconds in added.items():
        row(name, f"{seconds / operators * 1e6:.1f}")
    header("workload", "where all fits", "first step at half the peak", "second", "third")
    for workload in options.workloads:
        setting = workload, options.device
        fits = isolated(on_host.where_all_fits, *setting, options.rounds)
        half = isolated(on_host.plain_peak, *setting) // 2
        *firsts, planned = isolated(on_host.first_steps, *setting, half)
        row(workload, f"{fits:.3f}", *(f"{seconds / planned:.2f}" for seconds in firsts))


def depth(options):
    """Each interface on a model and on one ten times as deep."""
    header("interface", "call and first steps", "a step", "peak MiB")
    for name in scaling.INTERFACES:
        starts, steps, peaks = zip(*isolated(scaling.growth, name), strict=True)
        cells = [f"{low:.2f} to {high:.2f} s, {high / low:.1f}x" for low, high in (starts, steps)]
        row(
            name,
            *cells,
            f"{peaks[0] / MIB:.0f} to {peaks[1] / MIB:.0f}, {peaks[1] / peaks[0]:.1f}x",
        )


def gpu(options):
    """The targets for an H100. Without a GPU it runs a toy, whose figures mean nothing."""
    cuda = torch.cuda.is_available()
    print(
        torch.cuda.get_device_name() if cuda else "A toy on the CPU", torch.__version__, end="\n\n"
    )
    header("what", "tightfit", "peer", "target")
    for cells in on_gpu.rows("cuda" if cuda else "cpu"):
        row(*cells)


def simulation(options):
    """The simulator's predictions for the rows of ``gpu``."""
    header("what", "tightfit, simulated", "peer, simulated", "target")
    for cells in simulated.rows():
        row(*cells)


def main():
    steps, whole_runs = (
        (compare, smallest, longest, sweep, planning, checkpoint, offload, fx),
        (lengths, experts, soak, workflows, compiling, host, depth, gpu, simulation),
    )
    ranks = fsdp, traffic, quality, link, quantizer, parallelize, clusters
    tables = {table.__name__: table for table in (*steps, *whole_runs, *ranks)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=_FIXED_WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds of each step")
    parser.add_argument("--threads", type=int, help="compute threads in offload")
    parser.add_argument("--measure", action="store_true", help="measured costs in fx")
    parser.add_argument("--mib", type=int, default=384, help="the budget in longest")
    parser.add_argument("--multiples", nargs="+", type=int, default=[2], help="what longest tries")
    parser.add_argument("--steps", type=int, help="in lengths, experts, soak and quality")
    parser.add_argument("--seeds", type=int, default=3, help="in quality")
    parser.add_argument("--examples", nargs="+", choices=scripts.NAMES, default=scripts.NAMES)
    parser.add_argument("--models", nargs="+", choices=layouts.MODELS, default=list(layouts.MODELS))
    parser.add_argument("--megabits", type=int, help="a slow link in parallelize; it needs root")
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
