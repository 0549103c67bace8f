"""Choosing among equal forms of a program by the clock, for functions and for files."""
