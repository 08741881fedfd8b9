"""Saved programs: writing a `.pfx` file, and running one."""
