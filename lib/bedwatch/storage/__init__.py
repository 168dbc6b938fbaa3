"""Paths, Delta table access, snapshots and transactions."""
