"""Computes the rows of the `metrics` table."""
