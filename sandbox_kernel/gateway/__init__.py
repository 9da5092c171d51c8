"""The process that owns sandboxes, their policy and their kernels. Faces reach it only through its socket."""
