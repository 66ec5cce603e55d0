"""Transformations of the graph IR. Each is a plain function; the compiler puts them in order."""
