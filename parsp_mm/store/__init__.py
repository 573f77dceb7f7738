"""The run folder: its record, restoring, export and audit."""
