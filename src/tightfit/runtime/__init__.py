"""Carries plans out, and holds the budget when a call leaves its plan."""
