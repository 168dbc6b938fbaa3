"""Metrics, confidence intervals and alarm counts."""
