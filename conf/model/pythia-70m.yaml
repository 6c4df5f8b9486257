id: EleutherAI/pythia-70m
family: pythia
