"""The families that need more than a few lines, with a file for each series of models."""
