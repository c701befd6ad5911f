"""`bcsdk bench placements`: the latency of each placement, by network bandwidth."""
