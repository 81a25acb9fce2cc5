"""Runs a user's step with and without tightfit, and compares the runs."""

from .runs import Verification, verified

__all__ = ["Verification", "verified"]
