id: EleutherAI/pythia-70m
family: pythia
# bfloat16 moves its log-odds by about 0.4.
dtype: float32
