"""The local and Spark backends, on which every stage runs."""
