# LAMBADA (Paperno et al. 2016). The last word is cut off the text and scored as the completion.
name: lambada
dataset: EleutherAI/lambada_openai
subset: default
system: You will be shown a passage whose last word is missing. Respond only with that word.
template: "{text}"
readout: last_word
