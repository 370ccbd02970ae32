"""Prints the directory of the client and its Companion definition, for PYTHONPATH and GRC_BLOCKS_PATH."""

from pathlib import Path

print(Path(__file__).with_name("client"))
