"""Safe access to the host's files, for the gateway and for Jupyter's server. Any call here may block.

A guest can change a workspace at any moment. So paths are opened one name at a time, by descriptor, and only
regular files are read or written.
"""
