"""One module for each tracker. Only a sender process imports them, and so the clients."""
