"""What a session runs on: lines, keepers, jobs, the gates and escalation."""
