"""Commands, jobs, code, Git and installs, and the history of what has run."""
