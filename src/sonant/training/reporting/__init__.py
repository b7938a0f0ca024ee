"""What a run shows its user: progress, logs, experiment trackers and the HTML report."""
