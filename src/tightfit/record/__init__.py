"""From a running forward call to a graph."""
