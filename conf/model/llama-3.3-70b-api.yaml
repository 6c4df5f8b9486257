# Through Together, which serves quantised weights.
id: openai:meta-llama/Llama-3.3-70B-Instruct-Turbo
family: llama
open_weights: true
parameters: 70.6e+9
notice: >-
  Together is reported to have retired this model on 2026-10-22. The paper's scores of it are
  published:llama3.3-70b-instruct. To score new prompts, run its weights as llama-3.3-70b-instruct.
api:
  base_url: https://api.together.xyz/v1
  key_env: TOGETHER_API_KEY
  pin: [temperature] # With top_p, Together is reported to list zeros.
  extra:
    logprobs: 20 # Together takes K here.
    top_logprobs: null
    max_completion_tokens: null # Sends max_tokens instead.
