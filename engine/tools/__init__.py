"""Reports, verification and the expert server."""
