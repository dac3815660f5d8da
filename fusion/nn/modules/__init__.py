"""The operations as `torch.nn.Module`s. They own parameters and state, and name the steps that compute them."""
