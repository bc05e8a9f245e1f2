"""The known steps."""
