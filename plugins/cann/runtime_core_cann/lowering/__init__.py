"""Turns the core's graph and a step's layout into a list of aclnn calls."""
