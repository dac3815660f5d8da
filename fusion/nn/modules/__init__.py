"""The operations as `torch.nn.Module`s. They own parameters and scaling state, and `op_defs` says what they compute."""
