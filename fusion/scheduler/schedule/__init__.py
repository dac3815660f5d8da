"""The schedule language: loop nests and stages, and the helpers that schedulers build them with."""
