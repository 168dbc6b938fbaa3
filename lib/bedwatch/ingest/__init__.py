"""From hospitals' extracts to the canonical tables."""
