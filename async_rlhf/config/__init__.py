"""Typed, validated options. The command line, its help and the reference page all derive from them."""

from async_rlhf.config.root import Config

__all__ = ["Config"]
