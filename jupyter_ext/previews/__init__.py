"""Previews, as far as Jupyter has a part in them: it carries their requests, and exchanges their ids."""
