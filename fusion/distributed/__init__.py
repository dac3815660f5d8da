"""Turns a graph of whole tensors into one rank's program: ops on its shards, and the collectives between them."""
