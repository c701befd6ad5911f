"""Training, import, evaluation and optimization of models, and their export as bundles."""

import bcsdk.system.telemetry  # noqa: F401  (disables usage reporting before an engine is imported)
