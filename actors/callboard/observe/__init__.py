"""What reads the journal to report on it: traces, logs and statistics."""
