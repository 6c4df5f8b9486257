id: microsoft/Phi-4-mini-instruct
family: phi
