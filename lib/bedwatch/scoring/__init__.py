"""Applies fitted models to batches of feature rows."""
