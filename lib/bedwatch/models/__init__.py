"""A module or package for each model. Nothing here imports Spark or Ray."""
