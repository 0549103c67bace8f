"""Finds out what a converter takes, by converting and running one small graph at a time."""
