"""Greedy generation with GPT-2, where prompts join a running batch."""
