"""What the three services share: listening, access, signals, start-up and limits."""
