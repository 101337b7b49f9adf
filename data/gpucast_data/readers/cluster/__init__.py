"""What a cluster says of itself: its jobs, its nodes and its metrics."""
