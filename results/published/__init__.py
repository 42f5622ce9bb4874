"""The run records that ship with the package."""
