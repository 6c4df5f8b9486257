id: google/gemma-2-2b-it
family: gemma
