"""A loader's options."""
