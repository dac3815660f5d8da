"""Decides what fuses into each kernel, and what a library runs instead."""
