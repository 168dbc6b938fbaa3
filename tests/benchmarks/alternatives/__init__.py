"""The alternative implementations, and the inputs, timing and working directories of a comparison."""
