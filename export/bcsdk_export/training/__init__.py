"""The parts of a training run that all recipes share."""
