"""Finds this host's GPUs."""


def count_gpus() -> int:
    """Return the number of GPUs that PyTorch can use. PyTorch is slow to import, so only this call imports it."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
