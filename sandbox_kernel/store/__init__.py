"""The SQLite records, snapshots and volumes of a state folder, which outlast every process. Any call may block."""
