"""Deterioration of children on general wards, from Jeon et al. 2024, and its comparator."""
