"""DeepPBSMonitor (Feng et al. 2021), and its comparator on single steps."""
