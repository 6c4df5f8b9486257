# Through Together, which serves quantised weights.
id: openai:meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8
family: llama
open_weights: true
parameters: 400.0e+9
notice: >-
  Together is reported to have retired this model. The paper's scores of it are
  published:llama4-maverick-17b-128e-instruct. To score new prompts, name a server that has it as
  openai:NAME with api.base_url, or run the weights of llama-3.3-70b-instruct.
api:
  base_url: https://api.together.xyz/v1
  key_env: TOGETHER_API_KEY
  pin: [temperature] # With top_p, Together is reported to list zeros.
  extra:
    logprobs: 20 # Together takes K here.
    top_logprobs: null
    max_completion_tokens: null # Sends max_tokens instead.
