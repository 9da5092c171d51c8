"""Apart from the package's top, which the gateway may not import."""

__version__ = "0.1.0"
