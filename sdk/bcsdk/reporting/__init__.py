"""Output formatting: result writers, terminal tables, HTML reports and SVG charts."""
