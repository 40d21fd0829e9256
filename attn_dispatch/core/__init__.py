"""The vocabulary that every layer shares: masks, layouts, parameters and the checked call."""
