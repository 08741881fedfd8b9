"""The ways in: `torch.compile`, `make_traced` and TorchScript, from a user's function to compiled graphs."""
