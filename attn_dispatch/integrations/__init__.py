"""Other libraries' spellings of attention, translated to ours."""
