"""The click commands train, export, optimize and evaluate."""
