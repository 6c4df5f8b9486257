id: microsoft/Phi-3.5-mini-instruct
family: phi
