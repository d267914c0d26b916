"""Which one is better? Answered from run folders alone, with no torch and no network."""
