"""Scheduling by hand: the methods of tensors and axes, propagation, and the parameters of automatic schedulers."""
