"""Interventions on the system prompt: optimisation, transfer and voice transplant."""
