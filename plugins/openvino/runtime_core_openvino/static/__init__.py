"""The route of the NPU: a compiled model for each fixed shape of step, on public operations only."""
