"""Recognize media blocks in any provider's dialect."""

from __future__ import annotations

_TYPES = {"image", "image_url", "input_image", "audio", "input_audio", "video", "file", "media"}


def is_media(block: object) -> bool:
    """Whether a content block is an image, audio, video or PDF. Text documents are not."""
    return isinstance(block, dict) and block.get("type") in _TYPES
