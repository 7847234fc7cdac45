"""The gateway: the OpenAI API over the Lockstep client."""
