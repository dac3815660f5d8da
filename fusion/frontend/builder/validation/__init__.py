"""Checks a program's results against a reference, for `FusionDefinition.validate`."""
