id: google/gemma-4-31B-it
family: gemma
