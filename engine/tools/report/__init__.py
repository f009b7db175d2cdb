"""Self-contained HTML pages that show what a run or a generation did."""
