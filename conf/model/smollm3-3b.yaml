id: HuggingFaceTB/SmolLM3-3B
family: smollm
