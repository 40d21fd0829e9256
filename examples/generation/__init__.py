"""Generation with GPT-2, where prompts join a running batch and fork into several samples."""
