"""A language model that uses meters, named validation sets and the built-in callbacks."""
