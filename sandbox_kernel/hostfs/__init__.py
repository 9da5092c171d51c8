"""The host's files, as the gateway and Jupyter's server both must handle them. All of it may block.

A guest may be changing a workspace at any moment. So paths are walked one name at a time, by descriptor,
and only regular files are read or written.
"""
