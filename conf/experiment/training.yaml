# @package _global_
# Fidelity by training step. The models are the checkpoints, as in +pool=pythia_steps.
analyses: [training]
