"""Imports an ATen graph into the IR."""
