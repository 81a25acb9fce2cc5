"""Prints Markdown tables of tightfit beside its peers."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from . import trials
from .peers import PEERS
from .workloads import WORKLOADS

MIB = 2**20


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
        ours = {key: max(result[:2]) for key, result in zip(budgets, measured, strict=True)}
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
    )
    for workload in options.workloads:
        peaks, minimum = isolated(trials.peer_peaks, workload, options.device, [])
        ladder = trials.sweep_budgets(minimum[False], peaks["eager"])
        budgets = [(minimum[True], True), *((n, bool(at % 2)) for at, n in enumerate(ladder))]
        results = isolated(trials.budgeted_peaks, workload, options.device, budgets)
        usage = [max(result[:2]) / n for (n, _), result in zip(budgets, results, strict=True)]
        errors = [predicted / planned - 1 for _, planned, predicted, _ in results]
        row(
            workload,
            *(f"{minimum[disk] / MIB:.0f}" for disk in (False, True)),
            f"{max(usage):.3f}",
            f"{max(errors, key=abs):+.1%}",
            f"{max(result[3] for result in results):.2f} s",
        )


def planning(options):
    """The time to plan 20,000 operators."""
    header("offload", "planning")
    for disk in (False, True):
        seconds = isolated(trials.deep_planning, options.device, disk)
        row("disk" if disk else "none", f"{seconds:.1f} s")


def main():
    tables = {table.__name__: table for table in (compare, sweep, planning)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds in compare")
    options = parser.parse_args()
    tables[options.table](options)


if __name__ == "__main__":
    main()
