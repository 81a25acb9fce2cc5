"""``parallelize``: the search for a layout over ranks, and putting one on a model."""
