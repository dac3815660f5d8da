"""Runs a graph whose tensors are sharded over ranks: fused regions, with asynchronous collectives between them."""
