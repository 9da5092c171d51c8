"""What outlasts a process: the SQLite records, snapshots and volumes of a state folder. Every call may block."""
