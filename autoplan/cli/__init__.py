"""The `autoplan` command."""
