"""Prepares Dynamo's graph so that AOTAutograd traces it with eager's strides, aliasing and values."""
