"""Runs a graph whose tensors are sharded over ranks: fused stages, with asynchronous collectives between them."""
