"""Messages to tokens and tokens to replies, for training and serving alike."""
