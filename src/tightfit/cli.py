"""The ``tightfit`` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from .demo import run_demo
from .errors import BudgetError, OffloadError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tightfit", description="One line makes PyTorch training fit in a memory budget."
    )
    parser.add_argument("--version", action="version", version=version("tightfit"))
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Train a small transformer plainly and under a budget, and compare the two."
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--budget", default="300MiB", help="such as 200MiB or min (%(default)s)")
    demo.add_argument("--steps", type=_steps, default=6, help="steps per run (%(default)s)")
    demo.add_argument(
        "--disk", nargs="?", const=True, metavar="FOLDER", help="also offload to the disk"
    )
    options = parser.parse_args(argv)
    try:
        agreed = run_demo(options.budget, options.steps, options.disk or "auto")
    except (ValueError, BudgetError, OffloadError) as error:
        print(f"tightfit: {error}", file=sys.stderr)
        return 2
    return 0 if agreed else 1


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 3:
        raise argparse.ArgumentTypeError("pass 3 or more, since the first two steps are not timed")
    return int(text)
