"""Console summaries and HTML reports."""
