"""The server behind `pagemoe serve-experts`."""
