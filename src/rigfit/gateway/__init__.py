"""HTTP and the dashboard."""
