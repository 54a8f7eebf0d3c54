"""Lets people see their attention: `explain` and `plot`."""
