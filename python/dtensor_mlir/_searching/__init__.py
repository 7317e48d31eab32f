"""Finds a plan for a model, by exporting it and running `--dtensor-auto-plan`."""
