"""The write path: a job's workspace, its lock and journal, and publishing its result."""
