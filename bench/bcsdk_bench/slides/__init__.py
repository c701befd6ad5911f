"""`bcsdk bench slide`: tiles a second and peak memory on a whole slide."""
