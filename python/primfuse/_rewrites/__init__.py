"""The changes to a graph that must happen before or while PyTorch traces it."""
