"""A loader's configuration: Potluck's own options, and whether Potluck can serve the loader at all.

Start with `loader_config.py`.
"""
