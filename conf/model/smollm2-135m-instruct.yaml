id: HuggingFaceTB/SmolLM2-135M-Instruct
family: smollm
