id: google/gemma-2-9b-it
family: gemma
