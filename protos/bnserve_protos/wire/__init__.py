"""What client and server share: messages for arrays, values and errors, and their framing."""
