"""Passes over the traced ATen graphs, before they are imported into the IR."""
