"""Other vendors' chat APIs. Each request is translated into a chat, and so has that chat's ids."""
