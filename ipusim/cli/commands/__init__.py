"""A module for each command, under its name. Its `command` is a Click command, or a group of them."""
