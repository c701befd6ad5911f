"""Disables the usage reporting that some dependencies enable by default.

They read these variables on import, so `bcsdk` imports this module before any other.
"""

import os

OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # NNCF reports through the same package
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

os.environ.update(OPT_OUT_VARIABLES)
