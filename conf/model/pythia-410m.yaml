id: EleutherAI/pythia-410m
family: pythia
