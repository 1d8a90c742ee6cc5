"""Markdown for the chat page, which a second process turns into trees."""

from runtime_core.server.markdown.renderer import MAX_CHARACTERS, Renderer

__all__ = ["MAX_CHARACTERS", "Renderer"]
