id: mistralai/Ministral-8B-Instruct-2410
family: mistral
