"""Front ends: the ways in which a program becomes a graph."""
