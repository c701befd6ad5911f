"""`bcsdk train --ablate`: a recipe's published variants, cross-validated on the same folds."""
