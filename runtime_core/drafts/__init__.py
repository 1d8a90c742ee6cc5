"""Speculative decoding: a cheap draft guesses the next tokens, and the model (the target) verifies them in one step.

`detection` tells what kind of draft a file is, `loader` checks and loads it, and `heads` builds the graphs of EAGLE-3
and DFlash. At run time one of the `drafters` guesses, and the `speculator` decides from its `estimates` how many
guesses to verify.
"""
