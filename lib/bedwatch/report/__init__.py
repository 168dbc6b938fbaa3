"""report.html, and the chart of a single stay."""
