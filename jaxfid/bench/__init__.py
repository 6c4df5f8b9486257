"""The throughput benchmark: jaxfid, its baselines and the ceiling, in one run."""
