"""Marks on modules and functions, and running them where there is no budget."""
