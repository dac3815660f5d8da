"""A linear layer and the loss on its logits as one operation, which makes no pass over the logits of its own."""
