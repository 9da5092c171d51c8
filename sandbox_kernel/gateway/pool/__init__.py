"""What is started before it is wanted: boxes with a kernel in them, and a kernel for each notebook's restart."""
