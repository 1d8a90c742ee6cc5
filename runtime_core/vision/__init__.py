"""Images in a conversation: decoding them, the towers that turn them into rows, and the decoder's use of those."""

from runtime_core.vision.vision import Vision

__all__ = ["Vision"]
