__version__ = "0.1.0"
"""The version of jaxcoll, which must be the same on every rank."""
