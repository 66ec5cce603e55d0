"""A module for each command, under its name. Its `command` is a function, or a Typer of subcommands."""
