"""Synthetic cohorts, written as the extracts that a hospital would deliver."""
