id: EleutherAI/pythia-6.9b
family: pythia
