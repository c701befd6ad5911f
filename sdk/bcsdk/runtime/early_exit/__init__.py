"""The balanced and fast profiles at run time. It is imported only when one of them runs."""
