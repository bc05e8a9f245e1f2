"""Decoding images and audio through the cache."""
