"""Meshes, annotations and sharded arguments, in nvFuser's terms. `fusion.multidevice` has the public names."""
