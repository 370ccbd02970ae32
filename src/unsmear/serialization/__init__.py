"""The format of saved equalizers and models."""
