"""The entry point, and the account that it gives."""
