id: microsoft/phi-4
family: phi
