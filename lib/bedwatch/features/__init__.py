"""Feature kernels, which need no Spark, and the schemas of their tables."""
