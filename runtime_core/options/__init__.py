"""What users may choose, and the checks of the values that they give."""
