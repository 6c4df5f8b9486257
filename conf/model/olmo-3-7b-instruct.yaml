id: allenai/Olmo-3-7B-Instruct
family: olmo
