"""From a plan and models to aligned scores and their fidelity."""
