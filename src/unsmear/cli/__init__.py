"""The command-line interface: argument parsing, library calls and output."""
