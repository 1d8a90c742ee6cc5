"""Static shapes, for the NPU: one compiled model for each shape of step, built from public operations only."""
