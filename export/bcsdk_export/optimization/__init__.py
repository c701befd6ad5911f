"""Construction of the fast profile, and distillation into a student network."""
