"""Classification metrics, curves and significance tests."""
